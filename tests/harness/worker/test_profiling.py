"""The breakdown of a step: real profilers on the CPU, and traces written as those profilers write a GPU's."""

import gzip
import json
import os
import re
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import layerbench
from layerbench.harness.config.expand import expand
from layerbench.harness.records.profile import MAX_ENTRIES, REST, Entry, Profile, slowest_first
from layerbench.harness.records.record import read_records, save_record, trace_path
from layerbench.harness.scheduler.profiled import to_profile
from layerbench.harness.scheduler.schedule import run
from layerbench.harness.subjects.adapters import loaded_adapters
from layerbench.harness.subjects.runner import Subject
from layerbench.harness.worker.profiling import profiler_for
from layerbench.harness.worker.profiling.events import NO_MODULE, NO_OP, STEP, Sample, tally
from layerbench.harness.worker.profiling.hlo import origins
from support import records, runs
from support.users_code import QUICKLY, cases_of


def profile_of(folder, subject, *inputs, **options):
    (case,) = cases_of(folder, subject, *inputs, **options)
    with ExitStack() as settings:
        for adapter in loaded_adapters():
            settings.enter_context(adapter.keeping_settings())
        profiler = profiler_for(case, folder)
        prepared = profiler.prepare(Subject(case.variant), case.work().problem, SimpleNamespace(weights={}, inputs={}))
        prepared.step()
        events = profiler.record(prepared, 3)
    return replace(read(profiler, events), graph_breaks=profiler.graph_breaks())


def read(profiler, events):
    return tally(profiler.samples(events), profiler.step_starts(events))


def times(entries):
    return {entry.name: (entry.ms, entry.calls) for entry in entries}


def event(name, ts, dur, cat="cpu_op", tid=1, **args):
    return {"ph": "X", "name": name, "cat": cat, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}


@pytest.fixture
def torch(monkeypatch):
    """As in a fresh process, where nothing has been compiled."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.counters.clear()
        dynamo.graph_break_reasons.clear()
    return pytest.importorskip("torch")


def test_a_modules_backward_pass_counts_as_its_own(tmp_path, torch):
    class SlowBackward(torch.nn.Module):
        def forward(self, x):
            y = x.sin()
            y.grad_fn.register_hook(lambda *_: time.sleep(0.1))
            return y

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(SlowBackward()), torch.nn.Linear(4, 4))
    found = profile_of(tmp_path, model, torch.ones(2, 4), variants=["eager"], keys=["mode=forward_backward"])
    modules = times(found.modules)
    assert modules["1.0 (SlowBackward)"][0] >= 100 > modules["1 (Sequential)"][0]
    assert modules["0 (Linear)"][1] == 1 and times(found.ops)["aten::addmm"][1] == 2
    assert sum(entry.ms for entry in found.modules) == pytest.approx(sum(entry.ms for entry in found.ops), rel=1e-4)


def test_profiling_leaves_a_transformer_layer_on_its_fast_path(tmp_path, torch):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    found = profile_of(tmp_path, model, torch.ones(2, 3, 8), variants=["eager"])
    assert "aten::_transformer_encoder_layer_fwd" in times(found.ops) and not found.modules


def test_a_graph_break_is_named_with_its_line(tmp_path, torch):
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos()

    found = profile_of(tmp_path, {"mine": lambda x: torch.compile(branching, backend="eager")(x)}, torch.ones(3))
    (place,) = found.graph_breaks
    assert place.startswith(f"line {branching.__code__.co_firstlineno + 1}") and "in branching: " in place


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("impl", ["torch", "jax", "tensorflow"])
def test_a_peers_layers_get_the_time_of_their_own_ops(tmp_path, impl, device):
    if not find_spec(impl):
        pytest.skip(f"{impl} is not installed")
    network = "workload.architecture='Input(4),Dense(768),Activation(relu),Dense(768),Activation(relu),Dense(2)'"
    keys = ["workload=file", network, "workload.batch_size=256", "mode=forward_backward", f"impl={impl}"]
    options = ["impl.graph=true"] * (impl == "torch" and device == "gpu")
    (record,) = run(expand([*runs.QUICKLY, *keys, *options, f"device={device}"]).cases, tmp_path)
    assert len(record.layer_ms) == 5 and min(record.layer_ms[::2]) > 0, record.notes
    # A forward product and two backward ones for each dense layer.
    assert sum(op.calls for op in record.profile.ops if re.search("mm$|MatMul|dot", op.name)) >= 9
    assert device == "cpu" or max(record.layer_ms) == record.layer_ms[2]


def test_a_gpu_kernel_belongs_to_the_op_and_the_module_that_launched_it(torch):
    from layerbench.harness.worker.profiling.pytorch import PyTorch

    def kernel(name, launched, dur, tid=1):
        launch = event("cudaLaunchKernel", launched, 1, "cuda_runtime", tid, correlation=launched)
        return launch, event(name, 500 + launched, dur, "kernel", 7, correlation=launched)

    events = [
        event(STEP, 0, 1000),
        event("module a (Linear)", 10, 30),
        event("aten::addmm", 12, 20, **{"Sequence number": 5, "Fwd thread id": 0}),
        *kernel("gemm", 15, 8),
        event("module b (ReLU)", 50, 30),
        event("aten::relu", 52, 20, **{"Sequence number": 6, "Fwd thread id": 0}),
        *kernel("clamp", 55, 2),
        event("AddmmBackward0", 100, 50, tid=2, **{"Sequence number": 5, "Fwd thread id": 1}),
        event("aten::mm", 110, 20, tid=2),
        *kernel("gemm", 115, 16, tid=2),
        *kernel("replayed", 200, 1),
    ]
    found = read(PyTorch(True, None), events)
    assert times(found.modules) == {"a (Linear)": (0.024, 1), "b (ReLU)": (0.002, 1), NO_MODULE: (0.001, 0)}
    assert [(one.name, one.ms) for one in found.ops] == [
        ("aten::mm", 0.016),
        ("aten::addmm", 0.008),
        ("aten::relu", 0.002),
        (NO_OP, 0.001),
    ]
    assert times(found.kernels) == {"gemm": (0.024, 2), "clamp": (0.002, 1), "replayed": (0.001, 1)}


def test_on_a_gpu_jax_counts_kernels_and_not_their_launches(monkeypatch, tmp_path):
    pytest.importorskip("jax")
    from layerbench.harness.worker.profiling.jax import Jax

    monkeypatch.setenv("XLA_FLAGS", "")
    named = {"hlo_module": "jit_f", "hlo_op": "fusion.1"}
    events = [event(STEP, 0, 99), event("launch", 1, 50, **named), event("k", 9, 4, tid=7, kernel_details="", **named)]
    assert read(Jax(True, tmp_path), events) == Profile(kernels=[Entry("k", 0.004, 1)])


def test_a_fusion_of_our_layers_belongs_to_the_first_of_them():
    text = """
%fused (p: f32[2]) -> f32[2] {
  %zero = f32[] constant(0), metadata={op_name="jit(f)/layerbench_layer_0/max"}
  %add = f32[2]{0} add(%p, %p), metadata={op_name="jit(f)/layerbench_layer_2/add"}
  ROOT %max = f32[2]{0} maximum(%add, %zero), metadata={op_name="jit(f)/layerbench_layer_10/jit(relu)/max"}
}
ENTRY %main (x: f32[2]) -> f32[2] {
  %dot.1 = (f32[2]{0}, s8[4]{0}) dot(%x), metadata={op_name="jit(f)/transpose(jvp(Net))/up/while/body/transpose"}
  ROOT %fusion.1 = f32[2]{0} fusion(%dot.1), kind=kLoop, calls=%fused
}"""
    found = origins(text)
    assert (found["fusion.1"], found["dot.1"]) == (("layerbench_layer_2", "max"), ("Net/up", "dot"))


def test_a_product_keeps_its_layer_when_an_earlier_activation_is_fused_into_it():
    text = """
%fused (p: f32[2]) -> f32[2] {
  %max = f32[2]{0} maximum(%p, %p), metadata={op_name="jit(f)/layerbench_layer_1/jit(relu)/max"}
  ROOT %dot = f32[2]{0} dot(%max, %p), metadata={op_name="jit(f)/layerbench_layer_2/dot_general"}
}
ENTRY %main (x: f32[2]) -> f32[2] {
  ROOT %gemm_fusion = f32[2]{0} fusion(%x), kind=kCustom, calls=%fused
}"""
    assert origins(text)["gemm_fusion"] == ("layerbench_layer_2", "dot")


def test_the_median_step_is_kept_and_the_entries_beyond_the_limit_still_count():
    samples = [Sample("kernel", "k", at, us, 1) for at, us in ((-1, 5e3), (1, 9e5), (11, 1e3), (21, 2e3))]
    assert tally(samples, [0, 10, 20]).kernels == [Entry("k", 2.0, 1)]
    kept = slowest_first(Entry(str(n), 1.0, 1) for n in range(MAX_ENTRIES + 9))
    assert (len(kept), kept[-1]) == (MAX_ENTRIES, Entry(REST, 10.0, 10))


@pytest.mark.parametrize(("profile", "expected"), [("winner", "ac"), ("all", "abc"), ("none", "")])
def test_the_stock_row_and_the_winner_are_profiled_unless_the_key_says_otherwise(tmp_path, torch, profile, expected):
    cases = cases_of(tmp_path, dict.fromkeys("abcd", torch.sin), torch.ones(2), keys=[f"timing.profile={profile}"])
    rivals = [replace(records.record(ms=ms), case=case) for case, ms in zip(cases, (2, 3, 1), strict=False)]
    rivals.append(replace(records.record(status="wrong"), case=cases[-1]))
    assert "".join(record.case.impl.name for record in to_profile(rivals)) == expected


def test_a_trace_that_is_a_link_is_not_read(tmp_path):
    record = replace(records.record(), profile=Profile(kernels=[Entry("k", 1.0, 1)]))
    save_record(tmp_path, record)
    (path := trace_path(tmp_path, record.case)).parent.mkdir()
    (tmp_path / "private").write_bytes(b"trace")
    path.symlink_to(tmp_path / "private")
    assert not read_records(tmp_path).traces
    (tmp_path / "private").replace(path)
    assert read_records(tmp_path).traces[record.case.identity]() == b"trace"


def test_a_race_shows_its_breakdown_and_a_profiler_that_crashes_costs_only_that(tmp_path, torch):
    def fragile(x):
        if torch.autograd._profiler_enabled():
            os._exit(9)
        return torch.relu(torch.tanh(x))

    rivals = {"model": torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU()), "fragile": fragile}
    timing = QUICKLY["timing"] | {"profile": "all"}
    result = layerbench.race(rivals, torch.from_numpy(np.float32([1, 2])), device="cpu", timing=timing)
    assert list(result.table.status) == ["ok", "ok"] and "not broken down" in result.table.notes[1]
    modules = result.profile.query("by == 'module'")
    assert {"0 (Tanh)", "1 (ReLU)"} < set(modules.name) and modules.share.sum() == pytest.approx(1)
    assert "model spends" in str(result) and "aten::tanh" in result._repr_html_()

    packed, plain = (result.trace(tmp_path / name, "model").read_bytes() for name in ("t.json.gz", "t.json"))
    assert gzip.decompress(packed) == plain
    assert "module 0 (Tanh)" in {one["name"] for one in json.loads(plain)["traceEvents"]}
    with pytest.raises(layerbench.UsageError, match="has one: 'model'"):
        result.trace(tmp_path / "t.json", "fragile")

    page = result.report(tmp_path / "race.html").read_text()
    (link,) = re.findall(r'href="(race-traces/\w+.json.gz)"', page)
    assert (tmp_path / link).read_bytes() == packed and "model, by module" in page


def test_an_onnx_file_is_broken_down_by_node_and_by_op(tmp_path):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    text = "g (float[128,128] x) => (float[128,128] y) { a = MatMul(x, x) b = Softmax(a) y = MatMul(b, x) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for node, name in zip(model.graph.node, ("scores", "weights", "mix"), strict=True):
        node.name = name
    onnx.save(model, path := tmp_path / "model.onnx")
    found = profile_of(tmp_path, path, np.ones((128, 128), np.float32), variants=["cpu"])
    assert {name: calls for name, (_, calls) in times(found.ops).items()} == {"MatMul": 2, "Softmax": 1}
    assert times(found.modules).keys() == {"scores", "weights", "mix"}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_on_a_gpu_pytorchs_modules_account_for_the_kernels_that_cupti_saw(torch, mode):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 512))
    options = {"variants": ["eager", "graph", "compile"], "timing": {"processes": 1, "profile": "all"}}
    result = layerbench.race(model, torch.randn(4096, 2048), device="gpu", mode=mode, **options)
    assert not result.table.notes.str.contains("not broken down").any(), result
    kernels = result.profile.query("by == 'kernel'").groupby("label", sort=False).ms.sum()
    assert list(kernels) == pytest.approx(list(result.table.gpu_busy_ms), rel=0.3)
    assert result.profile.query("by == 'module'").name.iloc[0] == "0 (Linear)"


@pytest.mark.gpu
def test_on_a_gpu_jaxs_kernels_are_credited_to_their_scopes():
    jax = pytest.importorskip("jax")
    first, second = jax.named_scope("first")(lambda x: x @ x), jax.named_scope("second")(lambda x: x[:64] @ x)
    x = np.random.default_rng(0).normal(size=(2048, 2048)).astype(np.float32)
    result = layerbench.race(lambda x: second(jax.numpy.tanh(first(x))), x, device="gpu", variants="jit")
    assert result.profile.query("by == 'module'").name.iloc[0] == "first", result
