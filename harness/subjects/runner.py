"""A subject as an implementation: its recipe is run once, and a step is one call of the result."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import isroutine
from typing import TYPE_CHECKING, Any

import numpy as np

from layerbench.harness.errors import root_cause
from layerbench.harness.subjects.adapters import adapter_for, adapter_of_array
from layerbench.harness.subjects.adapters.base import Input, Named, Step, cast_type
from layerbench.harness.subjects.recipes import AS_GIVEN, BY_PARAMETERS, Recipe
from layerbench.harness.subjects.trees import leaves, map_leaves
from layerbench.impls.base import Arrays, Implementation, Prepared, Unsupported
from layerbench.impls.dtypes import HostArray, round_to
from layerbench.impls.failures import is_out_of_memory
from layerbench.impls.notes import Note

if TYPE_CHECKING:
    from layerbench.harness.subjects.bundle import Bundle

REFERENCE = -1
"""The reference's index among a bundle's models."""
KEPT = "the input "
"""Among the results, each input is named with this before it. A subject must leave its inputs as they were."""
NOT_FINITE = "not_finite."
"""Among the test data's weights, an array named with this before it has `not_finite` of the right result."""
FILLED = "filled."
"""One with this before it is true where the right result has a mask's fill value, such as -1e9."""
UNMASKED = "the unmasked part of "
"""Such a result is given again with this before its name, and zeros for the fill, which would hide any other error."""


@dataclass(frozen=True)
class SubjectProblem:
    """`model` is an index into the bundle's models."""

    bundle: str
    model: int
    recipe: Recipe
    seed: int
    with_dropout: bool = True

    @property
    def mode(self) -> str:
        return self.recipe.mode


def noise(seed: int, name: str, shape: tuple[int, ...]) -> HostArray:
    """Values from -1 to 1 that every type holds exactly, and that are the same in every process."""
    return round_to("bf16", np.asarray(np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(-1, 1, shape)))


def not_finite(values: HostArray) -> HostArray:
    """1 or -1 for an infinity, 2 for NaN, and 0 elsewhere."""
    return np.select([values == np.inf, values == -np.inf, np.isnan(values)], [1, -1, 2]).astype(np.int8)


def with_unmasked(results: Arrays, marks: Arrays) -> dict[str, HostArray]:
    """Adds the `UNMASKED` part of each result that is `FILLED` among the marks."""
    added = dict(results)
    for name, values in results.items():
        if (filled := marks.get(FILLED + name)) is not None and filled.shape == values.shape:
            # In float64, where the square of the most negative float32 is finite.
            added |= {name: values.astype(np.float64), UNMASKED + name: np.where(filled, 0, values)}
    return added


def comparable(values: HostArray) -> HostArray:
    """Complex numbers become pairs of floats, along a new last axis."""
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], -1)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _to_host(value: Any) -> HostArray | None:
    """None for what is no result, such as a string or an array of a class that could compute as it is read."""
    if isinstance(value, bool | int | float | complex | np.number | np.bool_):
        values = np.asarray(value)
    elif adapter := adapter_of_array(value):
        values = adapter.to_host(value)
    else:
        return None
    return None if values.dtype.kind in "OSU" else comparable(values)


class Runner(Prepared):
    """`unpickling_s` is the time that the subject took to reach this process, with the imports that it needs."""

    def __init__(self, problem: SubjectProblem, bundle: "Bundle") -> None:
        self._recipe = recipe = problem.recipe
        self._bundle, self._on_gpu, self.adapter = bundle, recipe.device == "gpu", adapter_for(recipe.framework)
        self.adapter.allow(recipe.dtype)
        started = time.perf_counter()
        stored, held = bundle.model(problem.model, recipe.device, recipe.cast)
        self.unpickling_s = time.perf_counter() - started
        widened = problem.model == REFERENCE and recipe.cast == "float64"
        in_float64 = self.adapter.in_float64(stored) if widened else None
        self.model = stored if in_float64 else self.adapter.open(stored, problem.with_dropout)
        # A gradient is known by its array's name, and a parameter may have an input's, such as `x.0`.
        parameters = self.adapter.parameters(self.model, held)
        self.parameters = {f"{name}~2" if name in bundle.inputs else name: one for name, one in parameters.items()}
        wide_default = recipe.dtype == "fp64" and "default_fp64" in recipe.traits
        self.adapter.set_up(self.model, recipe.dtype, recipe.mode, problem.with_dropout, widened or wide_default)
        self._loaded = {name: like.values for name, like in bundle.inputs.items()}
        self._arrays = {name: self._place(like.values, like) for name, like in bundle.inputs.items()}
        self._marks: Arrays = {}
        self._outputs: tuple[Any, Named] = None, {}
        floats = [name for name, like in bundle.inputs.items() if like.is_float]
        marked = [name for name in floats if bundle.inputs[name].requires_grad]
        wanted = marked or ([] if BY_PARAMETERS in recipe.traits else floats)
        if recipe.mode != "forward" and recipe.framework == "torch":
            for name in wanted:
                self._arrays[name].requires_grad_()
        self._call = self._arguments(self._arrays)
        self._made = {"fast": in_float64} if in_float64 else recipe.run(self.model, *self._call)
        self._fast = fast = self._made["fast"]
        if widened:
            self.adapter.check_widened(lambda: fast(*self._call[0], **self._call[1]))
        # ONNX Runtime has an allocator of its own, which PyTorch's figure for the GPU's memory would leave out.
        self.uses_frameworks_allocator = "session" not in self._made
        if "parameters" in self._made:
            # Under JAX they are an argument of `fast`, and the recipe may have cast them.
            self.parameters = dict(zip(self.parameters, self._made["parameters"], strict=True))

        def call(arrays: Named, **own: Any) -> Any:
            # Unless the call is being traced, its arguments are ready, and putting them together is not timed.
            args, kwargs = self._call if arrays is self._arrays else self._arguments(arrays)
            return fast(*args, **kwargs, **own)

        def seeds(name: str, shape: tuple[int, ...], is_complex: bool) -> HostArray:
            if is_complex:
                return np.asarray(seeds(name, shape, False) + 1j * seeds(f"{name}.imag", shape, False))
            # Small enough not to overflow fp16 when summed over the rows, and large enough not to underflow.
            return np.asarray(
                noise(problem.seed, name, shape) * 2.0 ** -round(math.log2(math.prod(shape[:-1]) or 1) / 4)
            )

        self._backward: Step | None = None
        if recipe.mode != "forward":
            self._backward = self.adapter.forward_backward(call, self.parameters, wanted, seeds)

    def _place(self, values: HostArray, like: Input) -> Any:
        dtype = cast_type(like.dtype, self._recipe.cast)
        return self.adapter.place(values, like, dtype, self._on_gpu and not like.stays_on_host)

    def _arguments(self, arrays: Named) -> tuple[tuple[Any, ...], dict[str, Any]]:
        placed = {id(like): arrays[name] for name, like in self._bundle.inputs.items()}
        args, kwargs = map_leaves(lambda _, leaf: placed.get(id(leaf), leaf), self._bundle.call, "x")
        return args, kwargs

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        before = dict(self._arrays)
        for name, values in inputs.items():
            if np.array_equal(values, self._loaded[name], equal_nan=True):
                # The array stays untouched, so that a cache of any kind would hit. The caches end up as cold.
                spare = self._place(values, self._bundle.inputs[name])
                if not self._on_gpu:
                    # A refill leaves the framework's threads spinning, which slows a step on another pool of threads.
                    self.adapter.refill(spare, values)
            else:
                self._arrays[name] = self.adapter.refill(self._arrays[name], values)
        self._loaded, self._marks = dict(inputs), weights
        # Otherwise they stay the objects that the recipe saw, which is all that it can tell of a dataclass.
        if any(one is not before[name] for name, one in self._arrays.items()):
            self._call = self._arguments(self._arrays)
        self.wait()

    def step(self) -> None:
        self._outputs = None, {}  # Or two steps' outputs would be alive at once.
        if self._backward:
            self._outputs = self._backward(self._arrays)
        else:
            self._outputs = self._fast(*self._call[0], **self._call[1]), {}

    def wait(self) -> None:
        self.adapter.wait(self._outputs, self._on_gpu)

    def wait_as_caller(self) -> None:
        self.adapter.wait_as_caller(self._outputs, self._on_gpu)

    def results(self) -> dict[str, HostArray]:
        outputs, named = self._outputs
        everything = {**dict(leaves(outputs, "y")), **named, **{KEPT + name: one for name, one in self._arrays.items()}}
        results = {name: values for name, one in everything.items() if (values := _to_host(one)) is not None}
        for name, values in results.items():
            if (marked := self._marks.get(NOT_FINITE + name)) is not None and marked.shape == values.shape:
                results[name] = np.where(marked == 0, values, np.where(not_finite(values) == marked, 0, np.nan))
        return with_unmasked(results, self._marks)

    def unread_outputs(self) -> list[str]:
        """Those of the last step that `results` leaves out, each with its class."""
        outputs = [(name, one) for name, one in leaves(self._outputs[0], "y") if not (one is None or isroutine(one))]
        return [f"{name} ({type(one).__name__})" for name, one in outputs if _to_host(one) is None]

    def notes(self) -> Sequence[str]:
        own = self.adapter.check(self._made, self._recipe.traits)
        return [*self.adapter.notes(self.model, self._recipe.variant), *own]

    def cache_was_warm(self) -> bool:
        return self.adapter.cache_was_warm()


@dataclass(frozen=True)
class Subject(Implementation):
    """The class of every subject's case. Its `variant` is in the problem's recipe too."""

    variant: str = AS_GIVEN

    def unsupported(self, problem: Any) -> str | None:
        recipe: Recipe = problem.recipe
        return recipe.refusal()

    def prepare(self, problem: Any) -> Prepared:
        # Here, since a worker under another interpreter imports this module, and need not have cloudpickle.
        from layerbench.harness.subjects.bundle import read_bundle

        as_written = self.variant in (AS_GIVEN, "eager")
        try:
            runner = Runner(problem, read_bundle(problem.bundle))
            if not as_written:
                # Compilers work at the first call.
                runner.step()
                runner.wait()
        except Exception as error:
            if as_written or isinstance(error, Unsupported) or is_out_of_memory(error):
                raise
            cause = f"{self.variant} cannot be applied to this subject ({root_cause(error)})."
            raise Unsupported(Note("variant", cause)) from error
        return runner
