"""The PyTorch modules against `torch.nn`, with our kernels emulated on the CPU."""

import copy
import gc
import pickle
import weakref
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("cupy")

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from layerbench.impls.base import Unsupported
from layerbench.impls.cuda.rnn.large_batch.tiling import BatchTiling
from layerbench.models.dropins import runner
from layerbench.models.dropins.torch import decision, dispatch, passes, precision
from layerbench.torch import GRU, LSTM, RNN, accelerate
from support.drop_in import assert_close, assert_matches_torch, flatten, results, twin_of
from support.emulated_device import OneTiling
from support.emulator import needs_compiler

pytestmark = [needs_compiler, pytest.mark.xdist_group("drop-in"), pytest.mark.usefixtures("devices")]
REAL_RACE = decision.race


@pytest.fixture
def rigged_race(devices, monkeypatch):
    """The race is really run, and ours wins it."""
    monkeypatch.setattr(decision, "race", lambda *arguments: REAL_RACE(*arguments) and (1.0, 2.0))


def states_for(module, *batch):
    shape = (module.num_layers * (1 + module.bidirectional), *batch, module.hidden_size)
    return [torch.randn(shape) for _ in range(1 + (module.mode == "LSTM"))]


def only_op(module):
    (plan,) = module._plans.assigned.values()
    return plan.stack.ops[0]


@pytest.mark.parametrize("given_states", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LSTM, {}),
        (LSTM, {"num_layers": 3, "batch_first": True, "bias": False}),
        (GRU, {"num_layers": 2, "bidirectional": True}),
        (RNN, {"nonlinearity": "relu"}),
    ],
)
def test_outputs_and_gradients_match_torch(kind, options, given_states):
    module = kind(3, 5, **options)
    assert_matches_torch(module, torch.randn(3, 3, 3), states_for(module, 3) if given_states else ())


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_unbatched_input_matches_torch(batch_first):
    module = LSTM(3, 5, batch_first=batch_first)
    assert_matches_torch(module, torch.randn(4, 3), states_for(module))


@pytest.mark.parametrize("path", ["cuda", "cudnn standard"])
def test_packed_sequences_match_torch_in_any_order_and_number(path, devices):
    module = GRU(3, 5, num_layers=2, bidirectional=True)
    module.hold_to(path)
    for lengths in ([4, 2, 2, 1], [1, 4, 2, 3], [2, 3, 1]):
        pack = partial(pack_padded_sequence, lengths=lengths, enforce_sorted=lengths[0] == 4)
        assert_matches_torch(module, torch.randn(4, len(lengths), 3), states_for(module, len(lengths)), prepare=pack)
    assert len(devices("fp32").searches) == 2 * (path != "cuda")


@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
def test_outputs_may_go_unused(used):
    assert_matches_torch(LSTM(3, 5), torch.randn(3, 2, 3), used=used)


def test_strided_and_misaligned_tensors_match_torch():
    module = LSTM(3, 5)
    assert_matches_torch(module, torch.randn(3, 2, 6)[..., ::2])
    assert_matches_torch(module, torch.randn(19)[1:].view(3, 2, 3))


def test_frozen_parameters_and_inputs_get_no_gradient():
    module, x = LSTM(3, 5), torch.randn(3, 2, 3)
    twin = twin_of(module)
    module.weight_hh_l0.requires_grad_(False)
    module(x)[0].sum().backward()
    twin(x.double())[0].sum().backward()
    assert module.last_choice.paths and module.weight_hh_l0.grad is None
    assert_close([module.weight_ih_l0.grad, module.bias_hh_l0.grad], [twin.weight_ih_l0.grad, twin.bias_hh_l0.grad])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autotune", [False, True])
def test_inference_matches_torch_and_training_can_follow(mode, autotune, rigged_race):
    module = accelerate(LSTM(3, 5), autotune=autotune)
    with mode():
        x = torch.randn(3, 2, 3)
        assert_close(flatten(module(x)), flatten(twin_of(module)(x.double())))
    assert module.last_choice.paths
    assert_matches_torch(module, torch.randn(3, 2, 3))


def test_single_steps_and_whole_sequences_may_alternate_in_inference(new_devices, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    module = LSTM(3, 5)
    for steps in (1, 3, 1):
        x, hx = torch.randn(steps, 2, 3), states_for(module, 2)
        with torch.no_grad():
            expected = twin_of(module)(x.double(), [state.double() for state in hx])
            assert_close(flatten(module(x, hx)), flatten(expected), "tf32")
    assert [problem.network.input_shape[0] for problem in new_devices("tf32").checks] == [1, 10]


def test_parameters_that_lie_as_the_op_wants_are_not_copied():
    module, x = LSTM(16, 16), torch.randn(2, 2, 16)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(module.parameters()).detach(), module.parameters())
    expected = assert_matches_torch(module, x)
    assert not module(x)[0].grad_fn.form.gathers
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        assert_close(results(module, x), expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_hook_may_hand_saved_tensors_back_with_other_strides(batch):
    """As `save_on_cpu` does with pinned memory."""
    module, x = LSTM(3, 5, batch_first=True), torch.randn(batch, 4, 3)
    expected = assert_matches_torch(module, x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_close(results(module, x), expected)


def test_a_call_like_an_earlier_one_is_not_read_again(monkeypatch):
    module, reads, read = LSTM(3, 5), [], dispatch.read
    monkeypatch.setattr(dispatch, "read", lambda *given: reads.append(given[1].shape) or read(*given))
    for steps in (2, 3, 2, 3):
        assert_matches_torch(module, torch.randn(steps, 2, 3))
    assert reads == [(2, 2, 3), (3, 2, 3)]


def test_a_call_follows_whatever_has_changed_since_the_last_one_of_its_size(monkeypatch):
    module, x = LSTM(3, 5, 2), torch.randn(4, 2, 3)
    assert_matches_torch(module, x)
    assert_matches_torch(module, x.view(2, 4, 3))
    assert_matches_torch(module, x.view(2, 4, 3).transpose(0, 1))
    module.batch_first = True
    assert_matches_torch(module, x)
    with torch.no_grad():
        assert not module(x)[0].requires_grad
    module.weight_hh_l1 = nn.Parameter(torch.randn(5, 20).T / 4)
    assert_matches_torch(module, x)
    assert not module.requires_grad_(False)(x)[0].requires_grad
    module.weight_hh_l0.requires_grad_()
    assert module(x)[0].requires_grad
    module.dropout = 0.5
    assert not torch.equal(module(x)[0], module(x)[0]) and torch.equal(module.eval()(x)[0], module(x)[0])
    exact = module(x)[0]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert not torch.equal(module(x)[0], exact)
    assert module.double()(x.double())[0].dtype == torch.float64 and not module.last_choice.paths


def test_several_forwards_may_precede_a_backward():
    module, x = LSTM(3, 5), torch.randn(3, 2, 2, 3)

    def gradients(module, x):
        state, loss = None, 0
        for part in x:
            y, state = module(part, state)
            loss = loss + y.square().sum()
        return torch.autograd.grad(loss, list(module.parameters()))

    assert_close(gradients(module, x), gradients(twin_of(module), x.double()))


def test_a_second_backward_gives_the_same_gradients_even_with_dropout():
    module = LSTM(3, 5, num_layers=2, dropout=0.5)
    loss = module(torch.randn(3, 2, 3))[0].square().sum()
    first, second = (torch.autograd.grad(loss, list(module.parameters()), retain_graph=True) for _ in range(2))
    assert module.last_choice.paths and all(map(torch.equal, first, second))


def test_a_second_derivative_is_refused_until_cudnn_is_switched_off():
    module, x = LSTM(3, 5), torch.randn(3, 2, 3, requires_grad=True)

    def penalise():
        y = module(x)[0]
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return torch.autograd.grad(dx.square().sum() + y.sum(), module.weight_hh_l0)

    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalise()
    with torch.backends.cudnn.flags(enabled=False):
        penalise()


@pytest.mark.parametrize("changed", ["x", "y", "weight"])
def test_changing_a_saved_tensor_in_place_is_detected(changed):
    module, x = LSTM(3, 5), torch.randn(3, 2, 3)
    y, _ = module(x)
    loss = y.sum()
    with torch.no_grad():
        {"x": x, "y": y, "weight": module.weight_hh_l0}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_seed_governs_dropout_even_on_the_call_that_searches(rigged_race):
    module, x = accelerate(LSTM(3, 5, num_layers=2, dropout=0.5), autotune=True), torch.randn(3, 2, 3)

    def output(seed):
        torch.manual_seed(seed)
        return module(x)[0]

    assert torch.equal(output(1), output(1)) and not torch.equal(output(1), output(2))
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_matches_torch(module.eval(), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_hold_the_call_that_searches(reentrant, rigged_race):
    module = accelerate(LSTM(3, 5, num_layers=2, dropout=0.3), autotune=True)
    for batch in (4, 1):
        x = torch.randn(3, batch, 3, requires_grad=True)
        torch.manual_seed(1)
        checkpoint(lambda x: module(x)[0], x, use_reentrant=reentrant).sum().backward()
        torch.manual_seed(1)
        assert_close([x.grad], torch.autograd.grad(module(x)[0].sum(), x))


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_the_race_takes_packed_sequences_and_states(kind, launches, monkeypatch):
    # Only our launches add to a step's time, since on a busy machine PyTorch can lose even to the emulator.
    ticks = count()
    monkeypatch.setattr(decision, "time", SimpleNamespace(perf_counter=lambda: next(ticks) + len(launches)))
    monkeypatch.setattr(decision, "race", REAL_RACE)
    module = accelerate(kind(3, 5, bidirectional=kind is GRU), autotune=True)
    results(module, torch.randn(3, 2, 3), states_for(module, 2), partial(pack_padded_sequence, lengths=[3, 1]))
    assert "It is faster here" in module.last_choice.reason


def test_autocast_computes_in_the_type_that_torch_would_and_keeps_that_of_gradients(monkeypatch):
    monkeypatch.setattr(precision, "_under_autocast", lambda *arguments: torch.float16)
    module = LSTM(3, 5)
    with torch.autocast("cpu", torch.float16):
        got = assert_matches_torch(module, torch.randn(3, 2, 3), states_for(module, 2), "fp16")
    assert [tensor.dtype for tensor in got] == [torch.float16] * 3 + [torch.float32] * 7


def test_the_type_under_autocast_is_that_of_torchs_output():
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False), torch.no_grad():
        expected = nn.LSTM(8, 8)(torch.zeros(1, 1, 8))[0].dtype
        found = precision.compute_type(torch.device("cpu"), torch.bfloat16, torch.float32, torch.float32)
    assert passes.TYPES[found] == expected


def test_tf32_follows_cudnns_setting(monkeypatch):
    ask = partial(precision.compute_type, torch.device("cpu"), None, torch.float32, torch.float32)
    assert ask() == "fp32"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert ask() == "tf32"


def test_new_lengths_and_batch_sizes_are_neither_padded_nor_searched_nor_verified_again(new_devices):
    module = LSTM(3, 5)
    for steps, batch in [(2, 6), (1, 6), (9, 6), (3, 5), (2, 1), (2, 13)]:
        got = assert_matches_torch(module, torch.randn(steps, batch, 3), states_for(module, batch))
        assert all(output.is_contiguous() for output in got[:3])
    assert all(plan.stack.batch == batch for (_, batch), plan in module._plans.assigned.items())
    assert len(new_devices("fp32").checks) == 1 and not new_devices("fp32").searches


def test_autotuning_searches_for_the_first_batch_size_only(devices):
    module = accelerate(nn.LSTM(3, 5), autotune=True)
    for batch in (7, 3, 9):
        assert_matches_torch(module, torch.randn(1, batch, 3))
    assert [problem.network.batch_size for problem in devices("fp32").searches] == [7]


def test_an_autotuned_stack_on_our_kernels_is_verified_and_run_as_one_op(devices):
    module = accelerate(nn.LSTM(4, 5, 3), autotune=True)
    module.hold_to("cuda")
    assert_matches_torch(module, torch.randn(3, 2, 4))
    assert [problem.network.layers[0].num_layers for problem in devices("fp32").searches] == [1, 1, 3]
    assert [len(plan.stack.ops) for plan in module._plans.assigned.values()] == [1]


def test_a_module_held_to_cudnn_pads_a_batch_to_a_size_that_was_verified(devices):
    module = LSTM(3, 5)
    module.hold_to("cudnn standard")
    for batch in (7, 5, 3, 9):
        assert_matches_torch(module, torch.randn(1, batch, 3), states_for(module, batch))
    assert [problem.network.batch_size for problem in devices("fp32").searches] == [7, 4, 16]


@pytest.mark.parametrize(("inputs", "dropout", "ops"), [(4, 0.0, 1), (3, 0.0, 2), (4, 0.5, 3)])
def test_a_stack_is_one_op_unless_dropout_or_an_unaligned_input_divides_it(inputs, dropout, ops, launches):
    module = LSTM(inputs, 5, num_layers=3, dropout=dropout)
    y, _ = module(torch.randn(2, 2, inputs))
    y.sum().backward()
    assert launches == ["forward"] * ops + ["backward"] * ops and module.last_choice.paths == ("cuda",) * 3
    assert_matches_torch(module.eval(), torch.randn(2, 2, inputs), states_for(module, 2))


def test_a_kernel_that_is_wrong_is_never_used(new_devices, monkeypatch):
    backend = type(new_devices("fp32").backend)
    matmul = backend.matmul
    monkeypatch.setattr(backend, "matmul", lambda self, out, a, b, accumulate=False: matmul(self, out, a, 2 * b))
    module = LSTM(3, 5)
    for batch in (2, 3):
        x = torch.randn(3, batch, 3)
        assert_close(results(module, x), results(twin_of(module), x.double()))
        assert module.last_choice.reason.code == "failed" and "y is off by" in module.last_choice.reason
    assert len(new_devices("fp32").checks) == 1


def test_calls_are_bound_once_for_each_stream_and_set_of_addresses(devices, monkeypatch):
    module, x, seen = LSTM(3, 5), torch.randn(2, 2, 3), []
    module(x)
    monkeypatch.setattr(
        devices("fp32"), "launch", lambda stream, workspace, op, bind, *arguments: seen.append(arguments)
    )
    module(x)
    assert runner.bind(0, *seen[0]) is runner.bind(0, *seen[0]) is not runner.bind(1, *seen[0])
    assert runner.bind.cache_info().maxsize == runner.REMEMBERED_CALLS


def test_weights_that_are_written_straight_to_torchs_list_are_used():
    modules, x = [LSTM(3, 5), nn.LSTM(3, 5)], torch.randn(2, 2, 3)
    modules[1].load_state_dict(modules[0].state_dict())
    for module in modules:
        module._flat_weights[1] = module.weight_hh_l0 * 3
    assert_close(*(flatten(module(x)) for module in modules))
    assert modules[0].last_choice.paths


def test_no_tensor_outlives_its_step():
    module, x = LSTM(3, 5), torch.randn(2, 2, 3)
    module(torch.randn(2, 2, 3))
    gc.disable()
    try:
        y = module(x)[0]
        saved = [weakref.ref(tensor.untyped_storage()) for tensor in y.grad_fn.saved_tensors[:4]]
        y.sum().backward()
        del x, y
        assert not any(storage() is not None for storage in saved)
    finally:
        gc.enable()


def test_a_lost_race_goes_to_torch_and_is_remembered(monkeypatch):
    x = torch.randn(2, 2, 3)
    for race in (lambda *arguments: (3.0, 2.0), None):
        monkeypatch.setattr(decision, "race", race)
        module = accelerate(LSTM(3, 5), autotune=True)
        module(x)
        assert str(module.last_choice) == "torch: It is faster here: cuda took 1.50 times as long."
    module.hold_to("cuda")
    assert_matches_torch(module, x)


def test_what_no_path_can_run_goes_to_torch_unless_the_module_is_held(devices, monkeypatch):
    def refuse(problem, among):
        raise Unsupported("Too large.")

    monkeypatch.setattr(devices("fp32"), "choose", refuse)
    module, x = accelerate(GRU(3, 5), autotune=True), torch.randn(2, 2, 3)
    module(x)
    assert module.last_choice.reason == "Too large."
    module.hold_to("cuda")
    with pytest.raises(Unsupported):
        module(x)
    with pytest.raises(ValueError, match="not a path"):
        module.hold_to("scan")


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (torch.zeros(2, 2, 4),),
        lambda: (torch.zeros(2, 2, 2, 3),),
        lambda: (torch.zeros(0, 2, 3),),
        lambda: (torch.zeros(2, 2, 3).half(),),
        lambda: (torch.zeros(2, 2, 3), torch.zeros(1, 3, 5)),
        lambda: (torch.zeros(2, 2, 3), torch.zeros(1, 5)),
        lambda: (torch.zeros(2, 2, 3), torch.zeros(1, 2, 5).double()),
        lambda: ([1.0],),
    ],
)
def test_bad_arguments_raise_torchs_own_errors(arguments):
    errors = []
    for kind in (GRU, nn.GRU):
        with pytest.raises((RuntimeError, ValueError, AttributeError)) as caught:
            kind(3, 5)(*arguments())
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda module, x: torch.jit.trace(module, x, check_trace=False),
        lambda module, x: torch.jit.script(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.export.export(module, (x,), strict=True).module(),
        lambda module, x: lambda x: torch.func.vjp(module, x)[0],
    ],
    ids=["trace", "script", "export", "strict export", "functorch"],
)
def test_transforms_see_torchs_own_forward(transform, launches):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = GRU(3, 5)

        def forward(self, x):
            return self.rnn(x)

    model, x = Model(), torch.randn(2, 2, 3)
    assert_close(flatten(transform(model, x)(x)), flatten(twin_of(model.rnn)(x.double())))
    assert not launches


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"proj_size": 2}, {"dtype": torch.float64}])
def test_projections_and_fp64_go_to_torch(options):
    module = LSTM(3, 5, **options)
    module(torch.zeros(2, 2, 3, dtype=options.get("dtype")))
    assert not module.last_choice.paths


def test_replaced_and_parametrized_weights_are_used():
    module, x = LSTM(3, 5), torch.randn(2, 2, 3)
    other = LSTM(3, 5)
    assert_close(flatten(torch.func.functional_call(module, dict(other.named_parameters()), x)), flatten(other(x)))
    expected = flatten(module(x))
    nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    assert_close(flatten(module(x)), expected)
    assert module.last_choice.paths


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_module_that_has_run_can_be_copied(duplicate):
    module, x = LSTM(3, 5), torch.randn(2, 2, 3)
    y = module(x)[0]
    other = duplicate(module)
    assert type(other) is LSTM and torch.equal(other(x)[0], y) and other.last_choice.paths


def test_an_accelerated_model_trains_as_it_did():
    def losses(change):
        torch.manual_seed(0)
        module, x = nn.LSTM(3, 5), torch.randn(3, 2, 3)
        optimizer, curve = torch.optim.SGD(module.parameters(), 0.5), []
        change(module)
        for _ in range(5):
            optimizer.zero_grad()
            curve.append((module(x)[0] - 0.5).square().mean())
            curve[-1].backward()
            optimizer.step()
        return curve

    assert_close(losses(accelerate), losses(lambda module: module))


def test_the_large_batch_kernel_follows_the_modules_sizes_in_training_and_inference(new_devices, monkeypatch):
    usual = OneTiling.best
    monkeypatch.setattr(
        OneTiling, "best", lambda self, work: usual(self, work) if work.backward else BatchTiling(16, 1, 4)
    )
    module = LSTM(8, 16, 2, dtype=torch.float16)
    for steps, batch in [(3, 5), (2, 9)]:
        x, states = torch.randn(steps, batch, 8).half(), [one.half() for one in states_for(module, batch)]
        assert_matches_torch(module, x, states, "fp16")
        with torch.no_grad():
            assert_close(flatten(module(x)), flatten(twin_of(module)(x.double())), "fp16")
    plans = module._plans.assigned.values()
    assert all("large-batch" in plan.stack.ops[0].runner.notes()[0] for plan in plans) and len(plans) >= 2
