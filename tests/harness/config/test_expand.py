"""From overrides and users' files to cases."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerbench import UsageError
from layerbench.harness.config.compose import composer_for
from layerbench.harness.config.expand import expand
from layerbench.harness.config.overrides import parse
from layerbench.harness.records.case import override_text
from support.runs import write

quickly = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def cases(line, *folders):
    return expand(shlex.split(line), folders, multirun=True).cases


def values(found, key):
    return [case.workload.values[key] for case in found]


def rerun(case):
    words = shlex.split(case.command())[2:]
    folders = [words[index + 1] for index, word in enumerate(words) if word == "--config-dir"]
    (again,) = expand(words[2 * len(folders) :], folders).cases
    return again


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("workload.hiden_size=8", "workload.hiden_size is not an option. Did you mean workload.hidden_size?"),
        ("hidden_size=8 workload=rnn", "Did you mean workload.hidden_size?"),
        ("workload=rnn timing.proceses=1", "Did you mean timing.processes?"),
        ("workload=rnn impl=scan impl.algo=best", "Use one of impl.fusion, impl.graph, impl.python."),
        ("workload=rnn impl=scan impl._target_=my.Class", "impl._target_ is not an option"),
        ("workload=rnn impl._target_=my.Class impl.tile=2", "write +impl.tile=VALUE"),
        ("workload.hidden_size=0", "workload.hidden_size=0 is out of range"),
        ("workload.hidden_size=0,-1", "out of range"),
        ("workload.hidden_size=1.5", "Give a whole number."),
        ("workload.hidden_size=null", "Give a whole number."),
        ("workload.dropout=nan", "out of range"),
        ("workload.cell=lsmt", "Did you mean lstm?"),
        ("workload.cell=GRU", "Did you mean gru?"),
        ("workload.skip_input=true workload.input_size=3", "Set workload.input_size=128."),
        ("workload.dropout=0.5", "workload.num_layers"),
        ("workload.lengths=[1,2]", "a list of 16 lengths"),
        ("workload.hidden_size=${nothing}", "workload.hidden_size"),
        ("workload=rnn impl=nump", "Did you mean numpy?"),
        ("workload=rnn impl=custom", "names no class"),
        ("sweep=quik", "Did you mean quick?"),
        ("workload.hidden_size", "Write KEY=VALUE"),
        ("~workload.cell", "would delete a key"),
        ("workload.hidden_size=range(1,100000)", "more than 20,000 cases"),
        ("workload.hidden_size=range(1,200) workload.seq_length=range(1,200)", "more than 20,000 cases"),
        ("workload.hidden_size=interval(1,2)", "not a list of values"),
        ("workload=rnn seed=1,2", "seed cannot be swept"),
        ("workload=rnn timing.processes=1,2", "only kind and cold_cache can be swept"),
        ("workload=rnn timing.processes=0,3", "timing.processes=0 is out of range"),
        ("workload=rnn resume=true", "Add out=FOLDER."),
        ("workload=rnn shard=2 shards=2", "shard counts from 0"),
        ("workload=rnn shard=0,1 shards=2", "applies to the whole run"),
        ("workload=rnn in_process=true", "Name one with impl=NAME."),
        ("workload=rnn hydra.run.dir=here", "Use out=FOLDER."),
    ],
)
def test_bad_arguments_are_refused_in_a_line(line, message):
    with pytest.raises(UsageError) as refusal:
        cases(line)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_several_values_need_a_multirun():
    with pytest.raises(UsageError, match="Add -m"):
        expand(["workload.hidden_size=8,16"])


def test_no_arguments_mean_the_quick_sweep():
    assert cases("") == cases("sweep=quick")


def test_a_workload_without_an_impl_races_them_all():
    found = cases("workload.cell=gru")
    assert {case.impl.name for case in found} >= {"cudnn", "scan", "numpy", "tensorflow", "jax", "torch"}
    assert len({case.contest for case in found}) == 1


def test_a_bad_value_in_a_sweep_costs_only_its_row():
    found = cases("impl=scan workload.hidden_size=16,-1,abc,32")
    assert [bool(case.invalid) for case in found] == [False, True, True, False]
    assert values(found, "hidden_size") == [16, -1, "abc", 32]


def test_hydras_sweep_grammar_works():
    assert values(cases("impl=numpy workload.hiddenSize=range(8,25,8)"), "hidden_size") == [8, 16, 24]
    assert values(cases("impl=numpy workload.batch_size=2 workload.lengths=[1,2],[3,4]"), "lengths") == [[1, 2], [3, 4]]
    assert {case.impl.name for case in cases("workload=rnn impl=glob(*)")}.isdisjoint({"race", "custom"})
    assert [case.impl.name for case in cases("workload=rnn impl=glob(t*)")] == ["tensorflow", "torch"]


def test_an_option_goes_to_the_implementations_that_have_it():
    found = cases("workload=rnn impl=scan,numpy,custom impl.fusion=none,gates impl._target_=my.Class +impl.tile=2")
    assert [case.label for case in found] == ["scan none", "scan gates", "numpy", "custom Class+tile2"]
    assert found[0].target.startswith("layerbench.")


def test_a_key_on_the_command_line_pins_its_axis():
    found = cases("sweep=hidden_size workload.hidden_size=24 impl=numpy")
    assert values(found, "hidden_size") == [24] * 4


def test_a_pinned_impl_keeps_the_sweeps_variants_of_it():
    assert {case.label for case in cases("sweep=gru_table impl=scan")} == {"scan gates", "scan none"}
    assert "cudnn standard" not in {case.label for case in cases("sweep=quick impl=cudnn")}


def test_shards_divide_the_cases_and_keep_rivals_together():
    line = "impl=numpy,scan workload.hidden_size=range(1,8)"
    parts = [cases(f"{line} shards=3 shard={shard}") for shard in range(3)]
    assert sorted(case.identity for part in parts for case in part) == sorted(case.identity for case in cases(line))
    assert [(len(part), len({case.contest for case in part})) for part in parts] == [(6, 3), (4, 2), (4, 2)]


@pytest.mark.parametrize("name", ["a b,c=d", "[x]*", "${x}", "???", "résumé", "007", "it's", "~nobody_here/x", "a\\"])
def test_out_is_taken_as_typed(name):
    assert expand(["workload=rnn", "impl=numpy", f"out={name}"]).out == Path(name)


def test_identities_never_change():
    line = "workload.cell=gru workload.batch_size=50 workload.hidden_size=1024 dtype=fp16 mode=train_step device=gpu"
    assert cases(f"{line} impl=cudnn impl.algo=best impl.graph=true")[0].identity == "a3233f2b0c1df0e4"


@pytest.mark.parametrize(
    ("key", "same"),
    [
        *((key, True) for key in ("workload.cell=lstm", "workload.input_size=128", "workload.dropout=0")),
        *((key, True) for key in ("impl.fusion=full", "seed=3", "timing.processes=5", "timing.budget_s=2")),
        *((key, False) for key in ("workload.input_size=64", "impl.fusion=none", "dtype=fp64", "mode=train_step")),
        *((key, False) for key in ("device=gpu", "timing.kind=throughput")),
    ],
)
def test_an_identity_follows_the_question_and_nothing_else(key, same):
    line = "workload=rnn impl=scan device=cpu"
    assert (cases(f"{line} {key}")[0].identity == cases(line)[0].identity) == same


def test_the_seed_does_not_change_the_work():
    networks = [cases(f"impl=numpy workload.lengths=random seed={seed}")[0].problem().network for seed in (0, 1)]
    assert networks[0] == networks[1]


texts = st.text(st.characters(codec="utf-8", exclude_characters="$?\0") | st.sampled_from("\\'\" ,=[]/-."), max_size=8)
plain_values = texts | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False)


@settings(quickly, max_examples=200)
@given(plain_values | st.lists(plain_values, max_size=3))
def test_any_value_reads_back_as_it_was_written(value):
    assert parse(composer_for(()), f"key={override_text(value)}").values == [value]


@quickly
@given(
    st.fixed_dictionaries(
        {"workload.hidden_size": st.integers(1, 300)},
        optional={
            "workload.cell": st.sampled_from(["lstm", "gru", "relu"]),
            "workload.input_size": st.integers(127, 129),
            "workload.bias": st.sampled_from(["none", "double"]),
            "workload.lengths": st.sampled_from(["random", [3] * 16]),
            "dtype": st.sampled_from(["fp32", "bf16"]),
            "device": st.sampled_from(["auto", "cpu", "gpu"]),
            "seed": st.integers(0, 9),
            "timing.kind": st.sampled_from(["latency", "throughput"]),
            "timing.budget_s": st.floats(0.001, 9),
        },
    ),
    st.fixed_dictionaries({"impl": st.just("scan"), "impl.graph": st.booleans()})
    | st.fixed_dictionaries({"impl": st.just("jax"), "impl.unroll": st.integers(1, 3)})
    | st.fixed_dictionaries({"impl._target_": st.just("my.Class"), "+impl.option": plain_values}),
)
def test_a_cases_command_gives_the_same_case(keys, impl):
    (case,) = expand([f"{key}={override_text(value)}" for key, value in (keys | impl).items()]).cases
    assert rerun(case) == case


@pytest.mark.parametrize(
    ("value", "spelt"),
    [
        ("../a-b/c.h5", "++impl.option=../a-b/c.h5"),
        ("/1e5", "++impl.option=/1e5"),
        ("a b", """'++impl.option="a b"'"""),
    ],
)
def test_a_command_spells_a_path_plainly(value, spelt):
    (case,) = expand(["workload=rnn", "impl._target_=my.Class", f"+impl.option={override_text(value)}"]).cases
    assert f" {spelt} " in case.command() and rerun(case) == case


def test_a_task_is_sent_to_the_command_that_takes_it():
    with pytest.raises(UsageError, match="layerbench train"):
        expand(["task=mnist"])


def test_a_users_sweep_crosses_rows_axes_and_impls(tmp_path):
    text = """
axes: {workload: {cell: gru}, mode: [forward, train_step]}
rows:
  - {workload.hiddenSize: [8, 16]}
  - {workload.hidden_size: 4, impl: numpy}
impls: [{impl: scan, fusion: [none, full]}, {impl: jax, only: gpu}]
"""
    found = cases("sweep=mine device=cpu", write(tmp_path, "sweep/mine.yaml", text))
    assert [case.label for case in found] == ["scan none", "scan full"] * 4 + ["numpy"] * 2
    assert set(values(found, "cell")) == {"gru"}
    assert rerun(found[0]).identity == found[0].identity


@pytest.mark.parametrize("choice", ["sweep=mine", "+experiment=mine"])
def test_a_sweep_may_be_written_in_hydras_style(tmp_path, choice):
    text = """# @package _global_
defaults:
  - override /impl: scan
workload: {cell: gru}
hydra:
  sweeper:
    params:
      workload.hidden_size: 8,16
      impl.fusion: none,gates
"""
    write(tmp_path, "sweep/mine.yaml", text)
    folder = write(tmp_path, "experiment/mine.yaml", text)
    found = expand([choice], [folder]).cases
    assert [case.label for case in found] == ["scan none", "scan gates"] * 2
    assert set(values(found, "cell")) == {"gru"}
    assert values(cases(f"{choice} workload.hidden_size=4", folder), "hidden_size") == [4, 4]
    assert rerun(found[-1]).identity == found[-1].identity


def test_a_users_workload_file_is_the_workload_that_it_fills_in(tmp_path):
    folder = write(tmp_path, "workload/decoder.yaml", "defaults: [rnn, _self_]\ncell: gru\n")
    assert cases("workload=decoder impl=numpy", folder)[0].identity == cases("workload.cell=gru impl=numpy")[0].identity


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("defaults: [scan, _self_]\nfusion: gates\n", "impl.fusion=full"),
        ("_target_: my.Class\ntile: 2\n", "impl.tile=4 +impl.extra=x"),
        ("_target_: layerbench.impls.scan.Scan\n", "+impl.fusion=none"),
    ],
)
def test_a_users_impl_file_reruns_with_the_options_that_it_was_given(tmp_path, text, keys):
    (case,) = cases(f"workload=rnn impl=mine {keys}", write(tmp_path, "impl/mine.yaml", text))
    assert rerun(case) == case


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sweep/mine", "axis: {dtype: fp16}", "axis is not a part of a sweep"),
        ("sweep/mine", "axes: {workload.hiden_size: 8}", "Did you mean workload.hidden_size?"),
        ("sweep/mine", "axes: {dtype: []}", "has no values"),
        ("sweep/mine", "axes: {out: here}", "applies to the whole run"),
        ("sweep/mine", "axes: [dtype]", "Cannot compose sweep=mine"),
        ("sweep/mine", "axes: {dtype: [", "line 1"),
        ("sweep/mine", "- dtype", "Cannot compose sweep=mine"),
        ("sweep/mine", "just words", "Cannot compose sweep=mine"),
        ("sweep/mine", "", "sweep=mine is empty"),
        ("sweep/mine", "rows: [8]", "not a mapping"),
        ("sweep/mine", "impls: [{fusion: none}]", "names no implementation"),
        ("sweep/mine", "impls: [cudnn, {impl: scan, algo: best}]", "entry for scan, impl.algo is not an option"),
        ("sweep/mine", "impls: [{impl: scan, only: GPU}]", "Use one of cpu, gpu,"),
        ("sweep/mine", "{axes: {impl: jax}, impls: [scan]}", "Keep only impls."),
        ("sweep/quick", "axes: {dtype: fp64}", "has the name of a built-in sweep"),
        ("impl/mine", "tile: 2", "names no class"),
        ("impl/mine", "- tile", "mine"),
        ("impl/mine", "{_target_: my.Class, frameworks: [cupy]}", "Write it as {cpu: numpy, gpu: cupy}."),
        ("impl/mine", "{_target_: my.Class, tile: .nan}", "NaN or infinite"),
        ("impl/mine", "{_target_: my.Class, tile: '???'}", "impl.tile has no value"),
        ("workload/mine", "cell: gru", "defaults: [rnn, _self_]"),
    ],
)
def test_a_bad_file_is_refused_in_a_line(tmp_path, name, text, message):
    with pytest.raises(UsageError) as refusal:
        cases(name.replace("/", "="), write(tmp_path, f"{name}.yaml", text))
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_file_with_another_extension_is_pointed_out(tmp_path):
    with pytest.raises(UsageError, match=r"Hydra reads only mine\.yaml"):
        cases("sweep=mine", write(tmp_path, "sweep/mine.yml", "axes: {dtype: fp64}"))
