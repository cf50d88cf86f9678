"""The study, on made-up records for its real cases, and on a tiny part that is really measured on the CPU."""

import hashlib
import lzma
import os
import random
import re
import socket
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from layerbench.cli import main as layerbench
from layerbench.harness.config.compose import composer_for
from layerbench.harness.device import contention
from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import BUNDLE, load_run, read_records, save_bundle, save_record
from layerbench.harness.records.summary import summarise
from layerbench.reports.analysis.contests import find_contests
from layerbench.reports.analysis.rows import make_rows
from support.made_up import toy_record, with_time, without_composing_each_sweep
from support.records import GPU, HOSTILE, record
from support.runs import SMALL, eventually, write

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.study import claims, compact, deepbench, manifest, publish, shards, standings
from benchmarks.study.__main__ import main
from benchmarks.study.parts import PARTS, StudyPart

pytestmark = pytest.mark.xdist_group("study")
expanded, one_composer = cache(StudyPart.contests), cache(composer_for)
BY_NAME = {part.name: part for part in PARTS}
COMMAND = " ".join([*SMALL[:2], "device=cpu timing.budget_s=0.005"])
TINY = StudyPart(
    "tiny",
    "A tiny part",
    "",
    tuple(f"{COMMAND} impl={impl} workload.hidden_size={size}" for size in (8, 16) for impl in ("scan", "numpy")),
    pace_s=1,
    processes=2,
    device="cpu",
)


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Shards find `benchmarks` in the current folder, which for a user is the checkout.
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(StudyPart, "contests", lambda part, shapes=None: expanded(part, shapes))
    monkeypatch.setattr("layerbench.harness.config.expand.composer_for", lambda folders: one_composer(tuple(folders)))
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path / "cache"))
    with without_composing_each_sweep():
        yield


@pytest.fixture
def no_charts():
    with patch("layerbench.reports.output.write.plan_charts", return_value=[]):
        yield


def contests_of(name):
    return BY_NAME[name].contests()


def made_up(name, ms=lambda case: 1.0):
    """`ms` gives a case's time, or its status."""

    def one(case):
        if isinstance(value := ms(case), str):
            return replace(toy_record(case), status=value, processes=[], reason=HOSTILE, log="/home/someone")
        return with_time(toy_record(case), value)

    return [[one(case) for case in cases] for cases in contests_of(name).values()]


def store(name, results, out="runs/study"):
    folder = Path(out, name)
    manifest.set_plan(folder, manifest.identities(contests_of(name)))
    for records in results:
        manifest.keep(folder, manifest.Result("a card", records), folder)


def as_contests(results):
    return find_contests(make_rows({"": [one for records in results for one in records]}))


def index():
    return " ".join(Path("reports/published/index.html").read_text().split())


def test_a_real_part_is_measured_resumed_published_and_replayed(capsys, monkeypatch, no_charts):
    monkeypatch.setenv("XLA_FLAGS", f"--dump={Path.cwd()}/a --host {socket.gethostname()}")
    assert main(["--shards=2", "--no-publish"], [TINY]) == 0
    folder = Path("runs/study/tiny")
    first, second = manifest.read_results(folder).values()
    assert {len(one.processes) for one in first.records + second.records} == {2}
    assert {process.process_memory_mb for one in first.records for process in one.processes} == {None}

    # A contest that lacks one rival is measured again whole, and the other is left alone.
    (folder / f"records/{second.records[0].case.identity}.json").unlink()
    assert main([], [TINY]) == 0
    kept, again = manifest.read_results(folder).values()
    assert kept == first
    assert all(new.processes != old.processes for new, old in zip(again.records, second.records, strict=True))

    published = load_run(Path("reports/published/tiny")).records
    assert list(map(summarise, published)) == list(map(summarise, kept.records + again.records))
    for path in filter(Path.is_file, Path("reports/published").rglob("*")):
        text = (lzma.decompress if path.name == BUNDLE else bytes)(path.read_bytes()).decode()
        assert not re.search(rf"{re.escape(socket.gethostname())}\b|{re.escape(str(Path.cwd()))}|benchmarks/", text)
    assert layerbench(["report", "reports/published/tiny", "-o", "again.html"]) == 0
    assert layerbench(["replay", "reports/published/tiny", "-o", "mine"]) in (0, 1, 3)
    assert {one.status for one in load_run(Path("mine")).records} == {"ok"}

    capsys.readouterr()
    assert main(["--extend", "--out=elsewhere", "--no-publish"], [TINY]) == 0
    assert capsys.readouterr().out == "tiny: 2 of 2 contests measured.\n"


def test_the_time_limit_keeps_whole_contests_only_and_leaves_no_process(capfd):
    quick, slow = TINY.contests().values()
    slow = [slow[0], replace(slow[1], timing=replace(slow[1].timing, budget_s=1000))]
    slow = [replace(case, timing=replace(case.timing, processes=1)) for case in slow]
    # Every process that the shard starts inherits this test's cache folder, and can be known by it.
    folder, cache = Path("tiny"), os.environ["LAYERBENCH_CACHE"]
    manifest.set_plan(folder, manifest.identities(TINY.contests()))

    def clock():
        """Time is up once the second contest's first rival has a record. The shard has the real clock."""
        written = Path(tempfile.gettempdir()).glob(f"layerbench-*/*/records/{slow[0].identity}.json")
        return deadline if any(written) or time.monotonic() > give_up else deadline - 0.05

    deadline, give_up = time.monotonic() + 1e6, time.monotonic() + 120
    with patch("benchmarks.study.shards.time") as fake:
        fake.monotonic = clock
        assert not shards.measure([[shards.ContestJob(TINY, folder, cases) for cases in (quick, slow)]], deadline, None)
    assert {one.case.identity for one in read_records(folder).records} == {case.identity for case in quick}
    assert len(manifest.read_results(folder)) == 1
    assert capfd.readouterr() == (".", "")

    def left():
        return [one for one in psutil.process_iter(["environ"]) if cache in (one.info["environ"] or {}).values()]

    assert eventually(lambda: not left())


def test_a_shard_that_cannot_write_says_why():
    Path("taken").write_text("")
    cases, _ = TINY.contests().values()
    cases = [replace(cases[1], timing=replace(cases[1].timing, processes=1))]
    (why,) = shards.measure([[shards.ContestJob(TINY, Path("taken/tiny"), cases)]], time.monotonic() + 1e6, None)
    assert "taken/tiny" in why and "run the same command again" in why


def test_a_part_is_not_continued_on_another_model_of_gpu(capsys):
    store("networks", made_up("networks")[:1])
    with patch("benchmarks.study.pending.describe_machine", return_value=replace(GPU, gpu="Another GPU")):
        assert main(["networks"]) == 3
    assert "It was begun on Made-up GPU, and this is Another GPU" in capsys.readouterr().out
    assert len(manifest.read_results(Path("runs/study/networks"))) == 1


def test_a_part_with_a_rival_that_is_unavailable_is_not_measured(capsys):
    part = replace(TINY, commands=(*TINY.commands, f"{COMMAND} impl=cudnn".replace("device=cpu", "device=gpu")))
    with patch("layerbench.harness.device.nvml.gpu_name", return_value=None):
        assert main([], [part]) == 3
    assert "Cannot measure tiny. No NVIDIA GPU" in capsys.readouterr().out
    assert not Path("reports").exists()


def test_a_record_that_was_measured_again_by_hand_does_not_join_its_old_rivals():
    results = made_up("networks")
    store("networks", results)
    save_record(Path("runs/study/networks"), replace(results[0][0], measured_at="later"))
    assert len(manifest.read_results(Path("runs/study/networks"))) == len(results) - 1


def test_parts_that_need_the_machine_alone_get_one_shard():
    names = ["gru_table"] * 2 + ["persistent"] * 2 + ["seq_length"] * 3 + ["memory", "conv_flags"]
    cases, _ = TINY.contests().values()
    stages = shards.stages([shards.ContestJob(BY_NAME[name], Path(), cases) for name in names], 3)
    assert [list(map(len, stage)) for stage in stages] == [[2], [2, 2, 1], [1], [1]]


def test_a_shard_with_a_large_contest_is_dealt_fewer():
    cases, _ = TINY.contests().values()
    (stage,) = shards.stages([shards.ContestJob(TINY, Path(), cases * size) for size in (3, 1, 1, 1)], 2)
    assert list(map(len, stage)) == [1, 3]


def test_two_parts_contests_on_one_problem_are_never_in_one_run():
    first, second = TINY.contests().values()
    jobs = [shards.ContestJob(TINY, Path(name), cases) for name, cases in (("a", first), ("b", second), ("b", first))]
    assert shards.runs(jobs) == [jobs[:2], jobs[2:]]


def test_the_dry_run_counts_what_is_left_and_writes_nothing(capsys):
    store("networks", made_up("networks", lambda case: "crashed" if case.mode == "forward" else 1)[1:])
    for options, left in (([], 6), (["--retry"], 18)):
        assert main(["--dry-run", "networks", "deepbench_rnn", *options]) == 0
        _, line, waiting, *_ = capsys.readouterr().out.splitlines()
        assert line.split()[:5] == ["networks", "4", "24", str(left), str(3 * left)] and "not counted" in waiting
    assert [path.name for path in Path().iterdir()] == ["runs"]


@pytest.mark.parametrize("name", [part.name for part in PARTS if not part.deepbench])
def test_every_contest_has_rivals_and_repeats(name):
    for cases in contests_of(name).values():
        assert len({case.identity for case in cases}) == len(cases) > 1
        assert all(case.timing.processes >= 2 and case.framework and not case.config_dirs for case in cases)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel", "Did you mean kernels?"),
        ("--minutes=nan", "positive"),
        ("--shards=0", "out of range"),
        ("--commit=main", "not a whole hash"),
        ("--out=a --to=a/b", "separate folders"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main([*arguments.split(), "--dry-run"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["latency", "throughput"])
def test_thinning_changes_no_figure(kind):
    draw = random.Random(0)
    for counts in [(2000, 2000, 2000), (5, 2000, 16), (17, 30, 101), (400,), (20,) * 9]:
        whole = record(kind=kind, processes=len(counts))
        samples = [[round(draw.lognormvariate(0, 0.3), 6) for _ in range(count)] for count in counts]
        whole = replace(
            whole, processes=[replace(one, samples_ms=own) for one, own in zip(whole.processes, samples, strict=True)]
        )
        thin = compact.thinned(whole)
        assert summarise(thin) == summarise(whole) and compact.thinned(thin) == thin
        assert len(counts) != 3 or max(len(one.samples_ms) for one in thin.processes) == compact.SAMPLES


def test_paths_and_the_hosts_name_are_taken_out():
    reason = "node7.lab: no '/opt/my/lib.so.9' or ~/x in /home/J Doe/a.py, at 3 GB/s (fp16/bf16). Try device=gpu."
    with patch("socket.gethostname", return_value="node7.lab"), patch.object(Path, "home", lambda: "/home/J Doe"):
        cleaned = compact.without_places(record(status="crashed", reason=reason)).reason
    assert cleaned == "<host>: no '<path>' or <path> in <path>, at 3 GB/s (fp16/bf16). Try device=gpu."


def test_a_damaged_bundle_is_named_and_a_bad_line_costs_only_itself(tmp_path):
    save_bundle(tmp_path, [record(), record("jax")])
    whole = (tmp_path / BUNDLE).read_bytes()
    for content, kept, message in [
        (whole[:-30], 0, "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", 0, "was skipped"),
        (lzma.compress(b"\n" * 200_000), 0, "unpacks to over"),
        (lzma.compress(b"{}\n" + lzma.decompress(whole)), 2, f"{BUNDLE}:1 was skipped"),
    ]:
        (tmp_path / BUNDLE).write_bytes(content)
        run = read_records(tmp_path)
        assert len(run.records) == kept and len(run.skipped) == 1 and message in run.skipped[0]


def gru_times(cudnn, stepwise, none):
    """Against 1 for scan with the gates fused."""
    times = {"cudnn standard": cudnn, "cudnn standard+stepwise": stepwise, "scan none": none}
    return lambda case: times.get(case.label.removesuffix("+graph"), 1)


def verdicts(**parts):
    measured = {name: as_contests(made_up(name, ms)) for name, ms in parts.items()}
    return claims.judge(measured, {})


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((0.4, 1.3, 1.25), ["holds", "holds", "holds"]),
        ((0.7, 0.5, 1.0), ["smaller now", "reversed", "gone"]),
        ((0.48, 1.01, 1.1), [None, "too noisy", "too noisy"]),
        ((2, "crashed", 3), ["reversed", "not judged", "holds"]),
    ],
)
def test_each_published_ratio_is_judged_from_the_records(times, expected):
    found = verdicts(gru_table=gru_times(*times), gemm_fusion=gru_times(*times))
    for judgement, verdict in zip(found, expected, strict=False):
        assert verdict is None or [line[-1] for line in judgement.grid.rows] == [verdict] * 4
    assert f"{1 / times[0]:#.3g}×" in found[0].figure and found[3].verdict == "Not measured"


def test_a_claim_holds_only_if_every_comparison_bears_it_out():
    good, bad = gru_times(0.4, 2, 2), gru_times(0.9, 2, 2)
    assert verdicts(gru_table=good, gemm_fusion=good)[0].verdict == "Holds"
    assert verdicts(gru_table=bad, gemm_fusion=bad)[0].verdict == "No longer holds"
    assert verdicts(gru_table=good, gemm_fusion=bad)[0].verdict == "Holds in 2 of 4 comparisons and fails in 2"
    assert verdicts(gru_table=good)[0].verdict == "Holds in 2 of 4 comparisons (2 not measured)"


def test_static_kernels_are_judged_only_where_they_fit():
    def ms(case):
        size = case.workload.values["hidden_size"]
        static, small = 1 if size < 2048 else "unsupported", {64: 0.5, 128: 1}.get(size, "unsupported")
        return {"persist_static": static, "persist_small_h": small}.get(case.options["algo"], 4)

    judgement = verdicts(persistent=ms)[3]
    assert [line[-1] for line in judgement.grid.rows] == ["beaten", "tied", *["holds"] * 3, "does not fit"] * 2
    assert judgement.verdict == "Holds in 6 of 10 comparisons and fails in 2 (2 tied)"
    assert "0.500× to 4.00×" in judgement.figure


def outcomes(*rivals, figure="time"):
    part = replace(TINY, scored=(figure,))
    return [(match.outcome, match.lead) for match in standings.find_matches(part, as_contests([rivals]))]


def test_a_loss_is_never_counted_as_anything_better():
    one = partial(record, device="gpu")
    ours, cudnn = one("cuda graph", 2), one("cudnn best+graph", 1)
    assert outcomes(ours, cudnn, one("jax", 4), one("torch", 3)) == [("lost", 0.5), ("won", 1.5), ("won", 3)]
    assert outcomes(ours, one("jax", 2.01)) == [("tied", pytest.approx(1.005))]
    assert outcomes(ours, one("jax", 4), one("torch", status="crashed")) == [("not judged", None)]
    assert outcomes(one("cuda", status="unsupported"), cudnn) == [("we cannot run", None)]
    assert outcomes(replace(one("auto", 1), choice={"paths": ["cudnn standard"]}), cudnn) == [("lost", 1)]
    assert outcomes(ours, replace(one("jax", 4), notes=[contention.GPU_NOTE])) == [("not judged", None)]
    # Our best wins, which must not hide that our kernels lose.
    assert outcomes(ours, cudnn, one("torch", 1.5)) == [("lost", 0.5), ("lost", 0.75), ("won", 1.5)]
    large = replace(ours, processes=[replace(process, peak_memory_mb=1000) for process in ours.processes])
    assert outcomes(large, one("jax", 4), figure="memory")[0][0] == "lost"


def test_the_index_shows_what_is_lost_failed_and_not_measured(no_charts):
    def ms(case):
        return {"cuda": 8 if case.mode == "forward" else "wrong", "cudnn": 2}.get(case.impl.name, 4)

    store("networks", made_up("networks", ms)[:3])
    assert main(["--publish-only"]) == 0
    page = index()
    assert f"{len(PARTS) - 1} of {len(PARTS)} parts are not measured" in page
    assert "Only 3 of its 4 contests are measured. 2 cases failed." in page
    assert "4.00×<small>the time" in page and "1 lost and 2 we cannot run" in page and "<img src=x" not in page
    assert page.count("Not measured.") == len(PARTS) - 1 + 4
    assert sorted(path.name for path in Path("reports/published").iterdir()) == ["index.html", "networks"]
    assert not any(one.log for one in load_run(Path("reports/published/networks")).records)


def test_publishing_keeps_other_parts_and_those_that_are_further_on(no_charts, capsys):
    store("networks", made_up("networks"))
    main(["--publish-only"])
    store("networks", made_up("networks")[:1], "new")
    store("conv_flags", made_up("conv_flags"), "new")
    assert main(["--publish-only", "--out=new"]) == 0
    assert "networks is kept" in capsys.readouterr().out
    assert len(manifest.read_results(Path("reports/published/networks"))) == 4
    assert all(f'href="{name}/report.html"' in index() for name in ("networks", "conv_flags"))


def test_publishing_changes_nothing_if_it_is_too_large_or_the_folder_is_not_its_own(no_charts, capsys):
    store("networks", made_up("networks"))
    with patch.object(publish, "MAX_BYTES", 1000):
        assert main(["--publish-only"]) == 2
    assert not list(Path("reports/published").iterdir())
    for folder, name in (("a", "index.html"), ("b", "networks/notes.txt")):
        write(folder, name, "mine")
        assert main(["--publish-only", f"--to={folder}"]) == 2
        assert Path(folder, name).read_text() == "mine"
    assert capsys.readouterr().err.count("--to") == 2


def test_redrawing_keeps_the_records_and_the_pages_link_to_their_charts():
    store("gemm_fusion", made_up("gemm_fusion")[:1])
    with patch("layerbench.reports.output.write.plan_charts", return_value=[]):
        main(["--publish-only"])
    before = {path: path.read_bytes() for path in Path("reports/published/gemm_fusion").iterdir()}
    with patch("layerbench.reports.charts.plan.MAX_PANELS", 1):
        assert main(["--redraw", "--out=empty"]) == 0
    assert [path.name for path, content in before.items() if path.read_bytes() != content] == ["report.html"]
    for page in Path("reports/published").rglob("*.html"):
        links = re.findall(r'(?:src|href)="((?!#|data:|https:)[^"#]*)', page.read_text())
        assert any(link.endswith(".png") for link in links) and all((page.parent / link).is_file() for link in links)


PUBLISHED = Path(__file__).parents[2] / "reports/published"


@pytest.mark.parametrize("name", sorted(path.parent.name for path in PUBLISHED.glob(f"*/{manifest.MANIFEST}")))
def test_each_published_part_opens_whole_and_has_the_cases_that_the_study_would_measure_today(name):
    run, planned = load_run(PUBLISHED / name), manifest.read_manifest(PUBLISHED / name).planned
    assert not run.skipped and not any(map(manifest.has_failed, run.records))
    assert manifest.read_results(PUBLISHED / name).keys() == planned.keys()
    if not BY_NAME[name].deepbench:
        assert planned == manifest.identities(contests_of(name))


CSV = "hidden,batch,timesteps,cell\n8,2,3,vanilla\n16,2,3,gru\n"
HEADER = """std::vector<std::tuple<int, int, int, std::string>> training_set = {
    std::make_tuple(8, 2, 3, "vanilla"),
    //std::make_tuple(1, 1, 1, "lstm"),
    std::make_tuple(16, 2, 3, "gru")
};
inference_server_set = { std::make_tuple(4, 1, 3, "lstm") };
"""


@pytest.fixture
def _short_list(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(
        deepbench.LISTS, "rnn", replace(deepbench.LISTS["rnn"], sha256=hashlib.sha256(CSV.encode()).hexdigest())
    )


@pytest.mark.usefixtures("_short_list")
def test_deepbenchs_list_is_downloaded_once_and_checked():
    write("good", "code/kernels/rnn_problems.h", HEADER)
    write("bad", "code/kernels/rnn_problems.h", HEADER.replace("16", "17"))
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for folder, message in (("bad", "wrong checksum"), ("none", "404")):
            with pytest.raises(UsageError, match=message):
                deepbench.shapes("rnn", f"{url}/{folder}")
            assert not deepbench.cached("rnn").exists()
        assert deepbench.shapes("rnn", f"{url}/good").read_text() == CSV
        assert deepbench.shapes("rnn", f"{url}/none").read_text() == CSV
        server.shutdown()


@pytest.mark.usefixtures("_short_list")
@pytest.mark.parametrize(
    ("name", "text"),
    [("code/kernels/rnn_problems.h", HEADER), ("rnn_train_problems.csv", CSV.replace(",", ";").replace("\n", "\r\n"))],
)
def test_deepbenchs_list_is_read_from_a_folder(name, text):
    contests = BY_NAME["deepbench_rnn"].contests(deepbench.shapes("rnn", write("my lists", name, text)))
    assert [cases[0].workload.values["cell"] for cases in contests.values()] == ["relu", "gru"]


def test_the_checksums_are_those_of_deepbenchs_lists():
    if not (data := os.environ.get("LAYERBENCH_TEST_DATA")):
        pytest.skip("LAYERBENCH_TEST_DATA is not set")
    lengths = [len(deepbench.shapes(kind, f"{data}/deepbench").read_text().splitlines()) for kind in deepbench.LISTS]
    assert lengths == [54, 95]
