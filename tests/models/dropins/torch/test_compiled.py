"""The PyTorch modules under `torch.compile`, with our kernels emulated on the CPU."""

import itertools
from unittest.mock import MagicMock

import pytest

pytest.importorskip("torch")
pytest.importorskip("cupy")

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from layerbench.impls import layers
from layerbench.impls.engine.op import Setting
from layerbench.models.dropins.runner import Runner
from layerbench.models.dropins.torch import device as torch_device
from layerbench.models.dropins.torch import operators, precision
from layerbench.torch import GRU, LSTM, accelerate
from support.drop_in import WithFlags, assert_close, flatten, results, twin_of
from support.emulator import needs_compiler

pytestmark = [needs_compiler, pytest.mark.xdist_group("drop-in")]


@pytest.fixture(autouse=True)
def fresh_dynamo(use_devices):
    torch.compiler.reset()


def compiled(module, function=None, backend="aot_eager", fullgraph=True, **options):
    """As a module that `results` can take."""
    function = function or (lambda x, hx: module(x, hx))
    return WithFlags(module, torch.compile(function, backend=backend, fullgraph=fullgraph, **options))


def test_one_graph_runs_our_kernels_at_any_length_and_batch_size(launches):
    module = GRU(3, 5, num_layers=2, bidirectional=True, batch_first=True)
    run = compiled(module, dynamic=True)
    for index, (batch, steps) in enumerate([(2, 7), (6, 2), (9, 9)]):
        x, states = torch.randn(batch, steps, 3), [torch.randn(4, batch, 5)]
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = results(run, x, states)
        assert launches == ["forward"] * 2 + ["backward"] * 2 and module.last_choice.paths == ("cuda", "cuda")
        assert all(map(torch.equal, got, results(module, x, states)))


def test_a_module_that_is_itself_compiled_runs_our_kernels_in_inference(launches):
    module, x = LSTM(3, 5), torch.randn(4, 3)
    with torch.no_grad():
        got = torch.compile(module, backend="aot_eager", fullgraph=True)(x)
    assert launches == ["forward"]
    assert_close(flatten(got), flatten(twin_of(module)(x.double())))


def test_a_second_backward_runs_the_forward_pass_again(launches):
    module, x = LSTM(3, 5, num_layers=2, dropout=0.5), torch.randn(3, 2, 3)
    loss = compiled(module)(x, None)[0].square().sum()
    first, second = (torch.autograd.grad(loss, list(module.parameters()), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second)) and launches.count("forward") == 4


def test_a_subclass_with_a_parametrization_compiles_in_a_checkpoint_under_autocast(launches, monkeypatch):
    class Doubled(nn.LSTM):
        def forward(self, x, hx=None):
            return super().forward(2 * x, hx)

    monkeypatch.setattr(precision, "_under_autocast", lambda *arguments: torch.float16)
    module, x = accelerate(nn.utils.parametrizations.weight_norm(Doubled(3, 5), "weight_hh_l0")), torch.randn(3, 2, 3)
    with torch.autocast("cpu", torch.float16):
        got = results(compiled(module, lambda x, hx: checkpoint(module, x, use_reentrant=False)), x)
        assert launches[-1] == "backward" and got[0].dtype == torch.float16
        assert_close(got, results(module, x), "fp16")


def test_where_our_kernels_cannot_run_the_graph_stays_whole():
    module, x, states = LSTM(3, 5, num_layers=2), torch.randn(3, 2, 3), torch.randn(2, 2, 2, 5)
    got = results(compiled(module), x, states, used=(0, 2))
    assert module.last_choice.reason.code == "device"
    assert_close(got, results(twin_of(module), x.double(), states.double(), used=(0, 2)))


def test_a_packed_sequence_runs_our_kernels_outside_the_graph(launches):
    module, x = GRU(3, 5, num_layers=2, bidirectional=True), torch.randn(3, 2, 3)

    def step(module, x):
        y = module(pack_padded_sequence(x, [3, 1]))[0].data
        return torch.autograd.grad(y.sum(), list(module.parameters()))

    got = torch.compile(step, backend="eager")(module, x)
    assert launches == ["forward"] * 2 + ["backward"] * 2
    assert_close(got, step(twin_of(module), x.double()))


def test_torchs_own_modules_compile_as_they_did(launches):
    ours, theirs, graphs = LSTM(3, 5), nn.LSTM(5, 5), []

    def both(x):
        return theirs(ours(x)[0])[0] + 1

    torch.compile(both, backend=lambda graph, _: graphs.append(graph.code) or graph)(torch.randn(3, 2, 3))
    assert launches == ["forward"] and "lstm" not in "".join(graphs) and not torch._dynamo.config.allow_rnn
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(both, backend="eager", fullgraph=True)(torch.randn(3, 2, 3))


def test_flattening_the_parameters_does_not_break_the_graph(monkeypatch):
    module, calls = LSTM(3, 5), []
    # On a CPU, PyTorch's own returns before the lines that Dynamo cannot trace.
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", torch.compiler.disable(lambda _: calls.append(1)))

    def step(x):
        module.flatten_parameters()
        return x + 1

    torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
    step(0)
    assert calls == [1]


def test_a_subclass_that_goes_round_our_forward_compiles_as_it_did():
    class Direct(nn.LSTM):
        def forward(self, x):
            return nn.LSTM.forward(self, x)[0]

    module, x, graphs = accelerate(Direct(3, 5)), torch.randn(3, 2, 3), []
    got = torch.compile(lambda x: module(x) + 1, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
    assert torch.equal(got, module(x) + 1) and "lstm" not in "".join(graphs)


def test_the_operators_pass_opcheck(devices, monkeypatch):
    parameters, x, states = list(LSTM(3, 5).parameters()), torch.randn(3, 2, 3), list(torch.randn(2, 1, 2, 5))
    # New memory is cleared, so that the unused ends of the saved buffers compare equal.
    allocate = torch_device._empty_strided_cpu
    monkeypatch.setattr(torch_device, "_empty_strided_cpu", lambda *strided: allocate(*strided).zero_())
    arguments = (x.requires_grad_(), states, parameters, None, "LSTM 5 1 1 2", True)
    torch.library.opcheck(operators.rnn, arguments)
    with torch.no_grad():
        y, _, c, *saved = operators.rnn(*arguments)
    arguments = ([y, None, c], x.detach(), states, y, *saved, None, "LSTM 5 1 1 2", True)
    operators.rnn_backward(*arguments)
    torch.library.opcheck(operators.rnn_backward, arguments, test_utils=("test_schema", "test_faketensor"))


def test_the_scratch_that_a_graph_reserves_holds_all_that_is_saved(devices, monkeypatch):
    device = devices("fp16")
    monkeypatch.setattr(device.backend, "module", lambda *_: MagicMock())
    estimator, sizes = device.estimator(), [(1, 1, 8), (50, 33, 8), (9, 70, 61)]
    for cell, hidden, depth, shape, flags in itertools.product(("lstm", "tanh"), (16, 21), (1, 4), sizes, (0, 3)):
        layer = layers.RNN(cell, hidden, depth, bidirectional=True, states=True)
        setting = Setting(device.backend, layer, shape, True, step_flags=layers.StepFlag(flags))
        padded = bool(hidden % 8 or shape[2] % 8)
        op = estimator.make_op(setting, padded, list(map(estimator.best, estimator.works(setting, padded))))
        runner = Runner(device, "cuda", setting, op)
        saved = runner.scratch_bytes(shape[0]) - runner.spare_bytes(shape[0])
        assert saved <= operators.saved_bytes(layer, shape, 2, bool(flags)) <= 1.2 * saved + 40_000
