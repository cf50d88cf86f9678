"""The PyTorch modules on a GPU. They share a few shapes, since each new one compiles kernels."""

import gc
from functools import partial
from unittest.mock import Mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("cupy")

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from layerbench.impls.cuda.rnn.large_batch.launch import LargeBatchKernel
from layerbench.models.dropins import gpu, runner
from layerbench.models.dropins.torch import decision
from layerbench.torch import GRU, LSTM, RNN, accelerate
from support.drop_in import (
    WithFlags,
    assert_close,
    assert_follows_flags,
    assert_matches_torch,
    flatten,
    results,
    twin_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("drop-in")]
STEPS, BATCH, SIZE = 32, 8, 64
each_path = pytest.mark.parametrize("path", ["cuda", "cudnn standard"])


@pytest.fixture(autouse=True)
def clean_start():
    torch.manual_seed(0)
    # Collected during a test, an earlier one's handles would wait for the GPU, and its tensors free addresses.
    gc.collect()


def lstm(path, dtype=torch.float16, **options):
    module = LSTM(SIZE, SIZE, device="cuda", dtype=dtype, **options)
    module.hold_to(path)
    return module


def draw(*shape, dtype=torch.float16):
    return torch.randn(shape or (STEPS, BATCH, SIZE), device="cuda", dtype=dtype)


def step(module, x, dy):
    y = module(x)[0]
    return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]


def expected_step(module, x, dy):
    return step(twin_of(module), x.detach().cpu().double().requires_grad_(), dy.cpu().double())


@each_path
def test_a_stack_matches_torch_at_any_length_and_a_shorter_batch(path):
    module = lstm(path, num_layers=2, batch_first=True)
    for batch, steps in [(BATCH, STEPS), (BATCH, 1), (BATCH, 75), (BATCH - 3, 9)]:
        assert_matches_torch(module, draw(batch, steps, SIZE), dtype="fp16")
        assert module.last_choice.paths == (path, path)


@each_path
def test_packed_sequences_with_states_match_torch_in_bf16(path):
    module, dtype = GRU(19, 37, bidirectional=True, device="cuda", dtype=torch.bfloat16), torch.bfloat16
    module.hold_to(path)
    for lengths in ([3, 12, 7, 1, 12], [9, 2, 4, 11, 5], [2, 6, 4]):
        pack = partial(pack_padded_sequence, lengths=lengths, enforce_sorted=False)
        x, h0 = draw(12, len(lengths), 19, dtype=dtype), draw(2, len(lengths), 37, dtype=dtype)
        assert_matches_torch(module, x, [h0], "bf16", prepare=pack)


def test_inference_is_true_fp32_when_tf32_is_off(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module, x = lstm("cuda", torch.float32), draw(dtype=torch.float32)
    with torch.inference_mode():
        got = flatten(module(x))
    assert module.last_choice.paths
    assert_close(got, flatten(twin_of(module)(x.cpu().double())))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_torchs_types(dtype):
    module, x = lstm("cuda", torch.float32), draw(dtype=torch.float32)
    with torch.autocast("cuda", dtype):
        got, theirs = results(module, x), results(nn.LSTM(SIZE, SIZE, device="cuda"), x)
    assert module.last_choice.paths and [one.dtype for one in got] == [one.dtype for one in theirs]
    assert_close(got, results(twin_of(module), x.cpu().double()), "fp16" if got[0].dtype == torch.float16 else "bf16")


@each_path
def test_a_second_backward_repeats_the_first_and_the_seed_repeats_dropout(path):
    module, x = lstm(path, num_layers=2, dropout=0.5), draw()
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(module(x)[0])
    assert module.last_choice.paths and torch.equal(*outputs)
    backward = partial(torch.autograd.grad, outputs[0], list(module.parameters()), draw(), retain_graph=True)
    assert_close(backward(), backward(), "fp16")


@each_path
@pytest.mark.parametrize(
    "earlier", [gpu.RUNS_BEFORE_GRAPH - 2, 4 * gpu.RUNS_BEFORE_GRAPH], ids=["launched", "replayed"]
)
def test_a_step_is_queued_on_the_callers_stream_without_waiting(path, earlier):
    """But for the step that makes a graph, where the driver itself may wait."""
    module, x, dy, later = lstm(path), draw().requires_grad_(), draw(), draw()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(earlier):
            x.detach().copy_(dy)
            step(module, x, dy)
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        x.detach().copy_(later)
        got = step(module, x, dy)
        was_busy = not side.query()
    torch.cuda.synchronize()
    assert module.last_choice.paths and was_busy
    assert_close(got, expected_step(module, x, dy), "fp16")


def test_a_steady_loop_binds_nothing_and_holds_no_more_memory():
    module, x, dy = lstm("cuda"), draw().requires_grad_(), draw()

    def run():
        held = []
        for _ in range(40):
            step(module, x, dy)
            held.append(torch.cuda.memory_allocated())
        # On a busy host, autograd's thread may not yet have let go of a step's gradients.
        return runner.bind.cache_info().misses, min(held[5:])

    (bound, memory), (bound_later, memory_later) = run(), run()
    assert bound_later == bound and memory_later <= memory


@pytest.mark.filterwarnings("error:layerbench launches")
@pytest.mark.parametrize(("size", "autocast"), [(SIZE, False), (SIZE, True), (1024, True)])
def test_replayed_passes_follow_their_inputs_and_weights_bit_for_bit(size, autocast, monkeypatch):
    graphs, make_graph = [], gpu.Gpu._graph
    monkeypatch.setattr(gpu.Gpu, "_graph", lambda *given: graphs.append(make_graph(*given)) or graphs[-1])

    def train_once(module, transposed):
        x, dy = draw(BATCH, BATCH, 60, dtype=torch.float32), draw(BATCH, BATCH, size)
        # The same addresses and shapes come with other strides.
        x, dy = (one.transpose(0, 1) if transposed else one for one in (x, dy))
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            got = step(module, x.requires_grad_(), dy if autocast else dy.float())
        with torch.no_grad():
            for parameter, gradient in zip(module.parameters(), got[2:], strict=True):
                parameter -= 1e-3 * gradient
        return [one.cpu() for one in got[:2]]

    def train(runs_before_graph):
        monkeypatch.setattr(gpu, "RUNS_BEFORE_GRAPH", runs_before_graph)
        gpu._repeated.cache_clear()
        torch.manual_seed(0)
        module = GRU(60, size, 2, batch_first=True, device="cuda")
        # Each turn frees all its tensors, so the allocator soon repeats its addresses.
        seen = [one for turn in range(24) for one in train_once(module, transposed=turn % 2)]
        assert module.last_choice.paths
        return seen

    launched = train(0)
    assert not graphs
    assert all(map(torch.equal, train(2), launched)) and len(graphs) >= 4


def test_a_free_choice_can_be_made_inside_backward(monkeypatch):
    races, race = [], decision.race
    # The race is run, but a busy host could make either side win it.
    monkeypatch.setattr(decision, "race", lambda *arguments: races.append(race(*arguments)) or (1.0, 2.0))
    monkeypatch.setattr(decision, "AutotuneCache", lambda *_: Mock(recall=lambda _: None))
    module = accelerate(nn.LSTM(SIZE, SIZE, device="cuda", dtype=torch.float16), autotune=True)
    x, dy = draw(256, BATCH, SIZE).requires_grad_(), draw(256, BATCH, SIZE)

    def first_in_backward(x):
        return module(x)[0] if torch.is_grad_enabled() else x.clone()

    checkpoint(first_in_backward, x, use_reentrant=True).backward(dy)
    assert module.last_choice.paths, module.last_choice
    assert len(races) == 1 and min(races[0]) > 0
    assert_close([x.grad], expected_step(module, x, dy)[1:2], "fp16")


@pytest.mark.filterwarnings("error:layerbench launches")
def test_an_autotuned_stack_is_a_wavefront_at_any_length_and_repeats_bit_for_bit():
    module = accelerate(lstm("cuda", num_layers=3), autotune=True)
    for steps in (300, 1, 45):
        x, dy = draw(steps, BATCH, SIZE).requires_grad_(), draw(steps, BATCH, SIZE)
        first, *later = ([one.cpu() for one in step(module, x, dy)] for _ in range(4 * gpu.RUNS_BEFORE_GRAPH))
        assert any("wavefront" in note for note in module.last_choice.notes)
        assert_close(first, expected_step(module, x, dy), "fp16")
        assert all(all(map(torch.equal, first, one)) for one in later)


@each_path
def test_a_warm_step_can_be_captured_on_a_new_stream(path):
    module, x, dy = lstm(path), draw().requires_grad_(), draw()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(module, x, dy)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        got = step(module, x, dy)
    assert module.last_choice.paths
    for _ in range(2):
        x.detach().copy_(draw())
        module.weight_hh_l0.detach().mul_(0.9)
        graph.replay()
        torch.cuda.synchronize()
        assert_close(got, expected_step(module, x, dy), "fp16")


def test_resets_and_masks_run_on_our_kernels_and_follow_their_tensors_in_a_graph():
    module = LSTM(SIZE, SIZE, num_layers=2, batch_first=True, device="cuda", dtype=torch.float16)
    resets, mask = torch.rand(2, STEPS, BATCH, device="cuda") < 0.2
    assert_follows_flags(module, draw(), [draw(2, BATCH, SIZE) for _ in "hc"], "fp16", resets=resets, mask=~mask)
    assert module.last_choice.paths == ("cuda", "cuda")
    x, resets, graph = draw(BATCH, STEPS, SIZE), resets.T.contiguous(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        module(x, resets=resets)
        with torch.cuda.graph(graph):
            y = module(x, resets=resets)[0]
        resets.logical_not_()
        graph.replay()
        assert module.last_choice.paths and torch.equal(y, module(x, resets=resets)[0])


@pytest.mark.parametrize(
    ("kind", "inputs", "hidden", "layers", "batches"),
    [(LSTM, 48, 256, 1, (160, 161, 24, 700)), (GRU, 60, 1024, 2, (16, 3)), (RNN, 19, 37, 3, (5, 300))],
    ids=["cluster", "grid", "block"],
)
def test_the_cost_models_kernels_take_any_batch_size_and_repeat_bit_for_bit(kind, inputs, hidden, layers, batches):
    module = kind(inputs, hidden, layers, device="cuda", dtype=torch.float16)
    for batch in batches:
        x = draw(12, batch, inputs)
        got = assert_matches_torch(module, x, dtype="fp16")
        assert module.last_choice.paths == ("cuda",) * layers and all(map(torch.equal, got, results(module, x)))
        with torch.no_grad():
            assert_close(flatten(module(x[:1])), flatten(twin_of(module)(x[:1].cpu().double())), "fp16")
        assert module.last_choice.paths


@pytest.mark.parametrize("compiled", [False, True])
def test_a_large_batch_runs_on_the_large_batch_kernel_at_any_size(compiled, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this GPU has no wgmma")
    widths, run_from = set(), LargeBatchKernel.run_from
    monkeypatch.setattr(LargeBatchKernel, "run_from", lambda *given: widths.add(given[0].inputs) or run_from(*given))
    torch.compiler.reset()
    module = LSTM(40 + 8 * compiled, 256, 2, device="cuda", dtype=torch.float16)
    run = WithFlags(module, torch.compile(lambda x, hx: module(x, hx), fullgraph=True)) if compiled else module
    twin = twin_of(module)
    for steps, batch in [(5, 1024), (1, 1301), (3, 601)]:
        x, states = draw(steps, batch, module.input_size), [draw(2, batch, 256) for _ in "hc"]
        got = results(run, x, states)
        assert_close(got, results(twin, x.cpu().double(), [one.cpu().double() for one in states]), "fp16")
        # Often enough that a pass is replayed from a graph.
        assert all(all(map(torch.equal, got, results(run, x, states))) for _ in range(8))
        with torch.no_grad():
            assert_close(flatten(module(x)), flatten(twin(x.cpu().double())), "fp16")
    assert widths == {module.input_size, 256}


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_compiled_bilstm_runs_our_kernels_and_matches_eager(options):
    torch.compiler.reset()
    module = lstm("cuda", num_layers=2, bidirectional=True)
    run = WithFlags(module, torch.compile(lambda x, hx: module(x, hx), fullgraph=True, **options))
    for steps, batch in [(STEPS, BATCH)] * 4 + [(9, 5)] * 3:
        torch.compiler.cudagraph_mark_step_begin()
        x, states = draw(steps, batch, SIZE), [draw(4, batch, SIZE) for _ in "hc"]
        got = [one.detach().clone() for one in results(run, x, states)]
        assert module.last_choice.paths and all(map(torch.equal, got, results(module, x, states)))


def test_a_compiled_module_that_our_kernels_cannot_hold_runs_cudnn():
    torch.compiler.reset()
    module, x = RNN(8, 4200, device="cuda", dtype=torch.float16), draw(3, 2, 8)
    got = results(WithFlags(module, torch.compile(lambda x, hx: module(x, hx), fullgraph=True)), x)
    assert module.last_choice.reason.code == "size"
    assert_close(got, results(twin_of(module), x.cpu().double()), "fp16")
