"""The reader, on made-up files. tests/benchmarks reads files that asv wrote."""

import contextlib
import json
import random

import pytest

from layerbench.harness.compare.asv_results import is_asv_results, load_asv_results
from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import Machine, save_record
from layerbench.harness.records.summary import process_medians
from support.records import record

TIME = "sweeps.quick.track_time"


def result(*cases, commit="a" * 40, machine="box", environment="py3", date=1):
    """Each case is a list of records, one for each round."""
    names = [f"'case {index}'" for index in range(len(cases))]
    return {
        "commit_hash": commit,
        "env_name": environment,
        "date": date,
        "params": {"machine": machine},
        "result_columns": ["result", "params"],
        "results": {TIME: [[0.001] * len(cases), [names]]},
        "version": 2,
        "layerbench": {TIME: {name: [r.to_json() for r in rounds] for name, rounds in zip(names, cases, strict=True)}},
    }


def write(root, data):
    folder = root / ".asv/results" / data["params"]["machine"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "machine.json").write_text("{}")
    (folder.parent / "benchmarks.json").write_text("{}")
    path = folder / f"{data['commit_hash'][:8]}-{data['env_name']}.json"
    path.write_text(json.dumps(data))
    return path


def only_run(root, data):
    (run,) = load_asv_results(write(root, data)).values()
    return run


@pytest.mark.parametrize("part", [".asv", ".asv/results", ".asv/results/box", ".asv/results/box/aaaaaaaa-py3.json"])
def test_every_level_of_asv_s_folder_gives_the_records_as_measured(tmp_path, part):
    given = [record("numpy", 2.0), record("cudnn best", status="unavailable", reason="No GPU.")]
    write(tmp_path, result(*([each] for each in given)))
    assert is_asv_results(tmp_path / part)
    ((name, run),) = load_asv_results(tmp_path / part).items()
    assert name == "aaaaaaaa on box" and not run.skipped
    assert [(r.case, r.processes, r.reason, r.libraries) for r in run.records] == [
        (r.case, r.processes, r.reason, r.libraries) for r in given
    ]
    assert run.records[0].machine.commit == "a" * 40


def test_a_run_s_folder_and_other_paths_are_not_asv_s(tmp_path):
    save_record(tmp_path / "run", record())
    (tmp_path / "notes.txt").touch()
    assert not any(is_asv_results(tmp_path / name) for name in ("run", "notes.txt", "missing", "."))


def test_commits_machines_and_environments_are_separate_runs_oldest_first(tmp_path):
    write(tmp_path, result([record()], date=3))
    write(tmp_path, result([record()], environment="same", date=3))
    write(tmp_path, result([record()], machine="other", date=3))
    write(tmp_path, result([record()], commit="b" * 40, date=2))
    assert list(load_asv_results(tmp_path / ".asv")) == [
        "bbbbbbbb on box",
        "aaaaaaaa on box (py3)",
        "aaaaaaaa on box (same)",
        "aaaaaaaa on other",
    ]


def test_rounds_are_repeats_of_one_case(tmp_path):
    (merged,) = only_run(tmp_path, result([record(ms=[1.0]), record(ms=[2.0])])).records
    assert process_medians(merged) == [1.0, 2.0]


def test_a_case_that_was_wrong_in_one_round_gets_no_time(tmp_path):
    (merged,) = only_run(tmp_path, result([record(), record(status="wrong"), record()])).records
    assert merged.status == "wrong" and not merged.processes


def test_rounds_on_two_gpus_are_never_pooled(tmp_path):
    rounds = [record(ms=[ms], device="gpu", machine=Machine(gpu=gpu)) for ms, gpu in ((1.0, "A"), (9.0, "B"))]
    (merged,) = only_run(tmp_path, result(rounds)).records
    assert (merged.device_name, process_medians(merged)) == ("B", [9.0])


def test_figures_without_records_are_refused_rather_than_filled_in(tmp_path):
    data = result([record()])
    del data["layerbench"]
    with pytest.raises(UsageError, match="has no records"):
        only_run(tmp_path, data)


def test_a_folder_with_nothing_saved_says_how_to_save(tmp_path):
    write(tmp_path, result([record()])).unlink()
    with pytest.raises(UsageError, match="--set-commit-hash"):
        load_asv_results(tmp_path / ".asv")


def test_a_damaged_record_costs_only_itself(tmp_path):
    data = result([record()], [record("jax")])
    del data["layerbench"][TIME]["'case 0'"][0]["status"]
    run = only_run(tmp_path, data)
    assert [each.case.impl.name for each in run.records] == ["jax"]
    assert len(run.skipped) == 1 and "'case 0'" in run.skipped[0] and "'status'" in run.skipped[0]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\x00", b"[" * 100_000, b'{"commit_hash": "a", "version": 3}'],
    ids=["empty", "cut", "list", "null", "binary", "deep", "newer"],
)
def test_a_damaged_file_is_named_and_costs_only_itself(tmp_path, content):
    damaged = write(tmp_path, result([record()])).with_name("damaged.json")
    damaged.write_bytes(content)
    (run,) = load_asv_results(tmp_path / ".asv").values()
    assert len(run.records) == len(run.skipped) == 1 and str(damaged) in run.skipped[0]
    with pytest.raises(UsageError, match=r"damaged\.json"):
        load_asv_results(damaged)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(tmp_path, encoding):
    path = write(tmp_path, result([record()]))
    clean = load_asv_results(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert load_asv_results(path) == clean


def test_no_value_of_the_wrong_type_gives_a_traceback(tmp_path):
    path, chance = write(tmp_path, result([record(), record()])), random.Random(0)
    clean = path.read_text()
    for _ in range(500):
        node = data = json.loads(clean)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or chance.random() < 0.25:
                break
            node = node[key]
        node[key] = chance.choice([None, "text", -1, 10**400, float("nan"), [], {}, [[]]])
        path.write_text(json.dumps(data))
        with contextlib.suppress(UsageError):
            load_asv_results(path)


@pytest.mark.parametrize(("figures", "complaints"), [([float("nan")], 0), ([None], 1), (None, 1)])
def test_a_commit_that_was_skipped_is_not_reported_as_one_that_failed(tmp_path, figures, complaints):
    early = result([record()], commit="b" * 40) | {"layerbench": {}}
    early["results"][TIME][0] = figures
    write(tmp_path, early), write(tmp_path, result([record()], date=2))
    (run,) = load_asv_results(tmp_path / ".asv").values()
    assert len(run.skipped) == complaints
