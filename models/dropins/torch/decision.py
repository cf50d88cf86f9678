"""Deciding how a module runs one shape.

By default the cost model picks our kernels. With autotuning, every path is timed for each stacked layer, and the
winners race PyTorch's own forward.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from layerbench.impls.base import Unavailable, Unsupported
from layerbench.impls.dtypes import DType
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import RNN, Shape, StepFlag
from layerbench.impls.notes import Note, as_note
from layerbench.impls.tuning.autotune_cache import AutotuneCache
from layerbench.impls.tuning.device_lock import alone
from layerbench.models.dropins.choice import find_runner, trial_problem
from layerbench.models.dropins.device import PATHS, Device
from layerbench.models.dropins.runner import Runner
from layerbench.models.dropins.torch.device import open_device, wait
from layerbench.models.dropins.torch.passes import TYPES, Passes
from layerbench.models.dropins.torch.stack import Arguments, Stack, part_depths

WARM_UP_ROUNDS, ROUNDS = 2, 5
_passes = cache(Passes)


class Use(NamedTuple):
    """What sets one call of a module apart from another, beside its length and batch size."""

    device: torch.device
    dtype: DType
    autocast: torch.dtype | None
    training: bool
    packed: bool
    states: bool
    flagged: bool
    dropout: bool
    one_step_inference: bool


@dataclass(frozen=True)
class PathChoice:
    """A path for each stacked layer; or none, and the reason why PyTorch's own forward runs.

    `notes` say how the paths were chosen, and which kernels they run.
    """

    paths: tuple[str, ...] = ()
    reason: str = ""
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return ", ".join(self.paths) or f"torch: {self.reason}"


class ShapePlan(NamedTuple):
    choice: PathChoice
    stack: Stack | None = None


def leave_to_torch(code: str, reason: str) -> ShapePlan:
    return ShapePlan(PathChoice(reason=Note(code, reason)))


def _plan_of(runners: Sequence[Runner], use: Use, how: str) -> ShapePlan:
    paths = tuple(runner.path for runner in runners for _ in range(runner.setting.layer.num_layers))
    notes = dict.fromkeys([Note("chosen", how), *(note for runner in runners for note in runner.notes())])
    stack = Stack(tuple(map(_passes, runners)), runners[0].setting.input_shape[1], TYPES[use.dtype], use.training)
    return ShapePlan(PathChoice(paths, notes=tuple(notes)), stack)


def _input_widths(layer: RNN, inputs: int, parts: int) -> list[int]:
    return [inputs] + [layer.directions * layer.hidden_size] * (parts - 1)


def estimate(layer: RNN, use: Use, shape: Shape, rivalled: bool) -> ShapePlan:
    """Our kernels, as the cost model picks them. Raises as `find_runner` does."""
    device, depths = (
        open_device(use.device, use.dtype),
        part_depths(layer.num_layers, shape[2], TYPES[use.dtype], use.dropout),
    )
    # With flags, a packed sequence's padding is among the steps that they skip.
    # PyTorch has resets and masks only as a loop of several launches a step, which is no rival.
    options = (use.training, use.packed and not use.flagged, use.flagged, rivalled and not use.flagged)
    runners = [
        find_runner(device, replace(layer, num_layers=depth), (*shape[:2], inputs), *options)
        for depth, inputs in zip(depths, _input_widths(layer, shape[2], len(depths)), strict=True)
    ]
    return _plan_of(runners, use, "The cost model chose these kernels, and they passed a test against float64.")


@cache
def _autotuned(device: Device, path: str, setting: Setting[RNN]) -> Runner:
    """Shared by all modules of a shape."""
    return Runner(device, path, setting, device.make_op(path, setting))


def torch_forward(layer: RNN, arguments: Arguments, training: bool) -> tuple[Tensor, ...]:
    """The output and the final states from PyTorch's own operator, without dropout."""
    x, batch_sizes, _, batch, initial, parameters, _ = arguments
    states = initial or [x.new_zeros(layer.state_shape((1, batch))) for _ in layer.state_names]
    hx = states if layer.cell == "lstm" else states[0]
    common = (hx, parameters, layer.bias != "none", layer.num_layers, 0.0, training, layer.bidirectional)
    function = getattr(torch, layer.cell if layer.gates > 1 else f"rnn_{layer.cell}")
    return tuple(function(x, *common, False) if batch_sizes is None else function(x, batch_sizes, *common))


def race(layer: RNN, use: Use, stack: Stack, arguments: Arguments) -> tuple[float, float]:
    """The seconds of our step and of PyTorch's. It touches neither the caller's gradients nor the random state."""

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device, requires_grad=use.training)

    x, initial = stand_in(arguments.x), [stand_in(state) for state in arguments.initial]
    parameters = [parameter.detach().requires_grad_(use.training) for parameter in arguments.parameters]
    trial = arguments._replace(x=x, initial=initial, parameters=parameters)

    def seconds(forward: Callable[[], Tensor]) -> float:
        wait(use.device)
        start = time.perf_counter()
        with torch.autocast(use.device.type, use.autocast, enabled=use.autocast is not None):
            y = forward()
        if use.training:
            torch.autograd.grad(y, [x, *initial, *parameters], y.detach())
        wait(use.device)
        return time.perf_counter() - start

    rivals = (lambda: stack(trial, 0.0)[0], lambda: torch_forward(layer, trial, use.training)[0])
    # The caller may be autograd's own thread, recomputing a checkpoint, and would then wait for itself.
    with torch.autograd.set_multithreading_enabled(False), warnings.catch_warnings(action="ignore"):
        for forward in rivals * WARM_UP_ROUNDS:
            seconds(forward)
        with alone():
            rounds = [[seconds(forward) for forward in rivals] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    return ours, theirs


def autotune(layer: RNN, use: Use, batch: int, arguments: Arguments, held: Sequence[str]) -> ShapePlan:
    """The fastest path for batches of up to `batch`. Paths that are `held` are not raced against PyTorch."""
    device = open_device(use.device, use.dtype)
    device.claim_thread()
    wait(use.device)
    flags = StepFlag.RESET | StepFlag.SKIP if use.flagged else StepFlag(0)

    def runner(depth: int, inputs: int, among: Sequence[str]) -> Runner:
        shape, packed = (arguments.steps, batch, inputs), use.packed and not flags
        setting = Setting(
            device.backend, replace(layer, num_layers=depth), shape, use.training, packed, step_flags=flags
        )
        return _autotuned(device, device.choose(trial_problem(setting, arguments.steps, batch), among), setting)

    widths = _input_widths(layer, arguments.x.shape[-1], layer.num_layers)
    by_width = {inputs: runner(1, inputs, held or PATHS) for inputs in dict.fromkeys(widths)}
    runners, depths = (
        [by_width[one] for one in widths],
        part_depths(len(widths), widths[0], TYPES[use.dtype], use.dropout),
    )
    if len(depths) < len(runners) and all(one.path == "cuda" for one in runners):
        # As one op, the layers can overlap.
        runners = [runner(depth, inputs, ["cuda"]) for depth, inputs in zip(depths, widths, strict=False)]
    plan = _plan_of(runners, use, "Autotuning found this the fastest that verifies.")
    if not held and not use.flagged:
        sizes, paths = [(arguments.steps - 1).bit_length(), batch, widths[0]], plan.choice.paths
        work = [repr(layer), repr(use[1:]), str(arguments.parameters[0].dtype), sizes]
        autotune_cache = AutotuneCache("torch", [work, paths, torch.__version__, device.identity()])
        if (ratio := autotune_cache.recall(float)) is None:
            assert plan.stack
            ours, theirs = race(layer, use, plan.stack, arguments)
            autotune_cache.remember(ratio := ours / theirs)
        if ratio > 1:
            return leave_to_torch("faster", f"It is faster here: {', '.join(paths)} took {ratio:.2f} times as long.")
    return plan


def decide(make_plan: Callable[[], ShapePlan], layer: RNN, use: Use, held: bool) -> ShapePlan:
    """The plan, or else PyTorch's own forward with the reason. A module that is `held` raises instead."""
    try:
        # A new thread is outside the caller's autocast, inference mode and hooks on saved tensors.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(make_plan).result()
    except (Unsupported, Unavailable, RuntimeError, MemoryError) as error:
        if held:
            raise
        if use.device.type == "cuda" and not isinstance(error, Unsupported):
            name = layer.cell.upper() if layer.gates > 1 else "RNN"
            warnings.warn(f"layerbench leaves this {name} to PyTorch. {error}", stacklevel=2)
        return leave_to_torch(as_note(error, "failed").code, str(error))
