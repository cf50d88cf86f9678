"""The adapter of NumPy, which is also the base of the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from layerbench.impls.base import Device, Mode, Unsupported
from layerbench.impls.dtypes import DType, HostArray
from layerbench.impls.notes import Note

Named = dict[str, Any]
Step = Callable[[Named], tuple[Any, Named]]
"""From the input arrays by name to the outputs, and the gradients by name."""
UNNAMED = "parameter#"
"""With a number, the name of a parameter that a function refers to."""
TYPE_NAMES: dict[DType, str] = {
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
SHORT_TYPES = {name: dtype for dtype, name in reversed(TYPE_NAMES.items())}
"""From the narrowest on."""
REAL_PARTS = {"complex128": "float64", "complex64": "float32"}
Factors = Callable[[str, tuple[int, ...]], HostArray]
"""What to multiply a parameter by, for its name and shape."""


def cast_type(own: str, cast: str | None) -> str:
    """The name of an array's type when its subject is cast. A complex type follows, down to 32 bits for each part."""
    if cast and own in REAL_PARTS:
        return "complex128" if cast == "float64" else "complex64"
    return cast if cast and own in SHORT_TYPES else own


def has_jax_for_gpu() -> bool:
    return any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def accelerate_notes(calls: Iterable[tuple[str, Note | None]]) -> list[Note]:
    """Each RNN's call comes with the reason why our kernels did not run it. Raises Unsupported if they ran none."""
    calls = list(calls)
    notes = [Note("fallback", f"{name} did not run on our kernels. {reason}") for name, reason in calls if reason]
    if len(notes) == len(calls):
        raise Unsupported(Note("fallback", " ".join(["accelerate ran no RNN on our kernels.", *notes[:1]])))
    return notes


@dataclass(frozen=True)
class Input:
    """An example's array, in a form that needs no framework.

    `dtype` is the name of its own type. `order` has its axes from the longest stride to the shortest, so that a
    transposed or channels-last example is timed as such. `strides` count entries, and are there only for a slice or a
    broadcast, which no order describes. One that `stays_on_host` was there while others were on a GPU.
    """

    values: HostArray
    dtype: str
    order: tuple[int, ...]
    requires_grad: bool = False
    stays_on_host: bool = False
    strides: tuple[int, ...] = ()

    @property
    def is_float(self) -> bool:
        return self.dtype in SHORT_TYPES or self.dtype in REAL_PARTS

    @property
    def span(self) -> int:
        """How many entries its `strides` reach over."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.values.shape, self.strides, strict=True))

    def strided(self, strides: Sequence[int]) -> Self:
        """With these strides, unless they are dense, or are those of overlapping windows, which cannot be refilled."""
        reach = 1
        for stride, size in sorted(zip(strides, self.values.shape, strict=True)):
            if size > 1 and 0 < stride < reach:
                return self
            reach += (size - 1) * stride
        return self if self.values.size in (0, reach) else replace(self, strides=tuple(strides))

    @classmethod
    def of(cls, values: HostArray, dtype: str, strides: Iterable[int], requires_grad: bool = False) -> Self:
        order = np.argsort([-abs(stride) for stride in strides], kind="stable")
        return cls(np.array(values), dtype, tuple(map(int, order)), requires_grad)


class Adapter:
    """`name` is the module that its workers import, and `modules` are those whose use marks a function as its own."""

    name = "numpy"
    modules: tuple[str, ...] = ("numpy", "scipy", "numba")
    xp: Any = np

    # Where the subject was made

    def is_array(self, value: Any) -> bool:
        """Only for the framework's plain arrays: a subclass could put its work off until it is read."""
        return type(value) is self.xp.ndarray

    def is_dense(self, array: Any) -> bool:
        """An input that is not is passed on as it is, like any other object."""
        return True

    def on_gpu(self, array: Any) -> bool:
        return False

    def devices(self) -> tuple[Device, ...]:
        """Those that this build of the framework could use, found without opening one."""
        return ("cpu",)

    def as_input(self, array: Any) -> Input:
        like = Input.of(self.to_host(array), array.dtype.name, array.strides)
        return like.strided([abs(stride) // array.itemsize for stride in array.strides])

    def parameters(self, model: Any, held: list[Any]) -> Named:
        """The model's parameters by name. `held` are the arrays that were found in it, or in what it refers to."""
        return {}

    def own_dtype(self, model: Any) -> DType | None:
        """The narrowest type that the model computes in, if the arrays that `detach` finds do not tell."""
        return None

    def traits(self, model: Any) -> set[str]:
        """What decides the variants that apply, and how the model is verified. The recipes read them."""
        return set()

    def traits_in_use(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
        """Those that show only when the model is traced on its example."""
        return set()

    def detach(self, value: Any) -> Any:
        """For an array in a subject that must be placed as it is loaded, what `restore` takes. None for all else."""
        return None

    def reduce(self, value: Any) -> Any:
        """How to pickle an object of this framework that cannot pickle itself."""
        return NotImplemented

    def registered(self, content: bytes, classes: Sequence[type]) -> list[Any]:
        """What must be registered with the framework before this pickle, which holds these classes, is loaded."""
        return []

    def moved(self, call: Any, to_gpu: bool, dtype: str | None) -> Any:
        """The caller's example as the winner takes it, for a recipe that captures a graph."""
        return call

    def bring_home(self, model: Any, run_recipe: Callable[[Any], Any]) -> Any:
        """Make the winner in the caller's process, and leave their model and the framework's settings as they are."""
        return run_recipe(model)

    def keeping_settings(self) -> AbstractContextManager[Any]:
        """Restores on leaving all that `set_up` and the recipes set globally, which `in_process` does in the caller."""
        return nullcontext()

    # In a worker

    def allow(self, dtype: DType) -> None:
        """Let the framework hold this type, before the model is unpickled."""

    def open(self, model: Any, with_dropout: bool = True) -> Any:
        """What the recipe takes as `model`. For a `ModelFile` that is its path, or the model in it."""
        return model

    def in_float64(self, model: Any) -> Any:
        """What runs the model as the reference, where its recipe cannot do that. None for any other model."""
        return None

    def watch(self, model: Any) -> list[Note]:
        """A list that fills as this copy of the reference is called, with why an honest variant may differ from it."""
        return []

    def check_widened(self, call: Callable[[], Any]) -> None:
        """Raises an error if `call` computes another function in float64, and not the same one more exactly."""

    def restore(self, detached: Any, to_gpu: Callable[[bool], bool], dtype: str | None) -> Any:
        """`to_gpu` is told whether the array was on a GPU. A float array is cast to `dtype`, if one is given."""
        raise NotImplementedError

    def set_up(self, model: Any, dtype: DType, mode: Mode, with_dropout: bool, widened: bool) -> None:
        """Set what the framework keeps globally, and finish a model that has just been unpickled.

        A `widened` model is a reference that has been cast to float64, or was made where that is the default type.
        """

    def to_host(self, array: Any) -> HostArray:
        """bfloat16 comes as float32."""
        return np.asarray(array)

    def place(self, values: HostArray, like: Input, dtype: str, on_gpu: bool) -> Any:
        """A new array of these values, laid out `like` the example."""
        if like.strides and self.xp is np:
            memory = np.zeros(like.span, dtype)
            strides = [stride * memory.itemsize for stride in like.strides]
            return self.refill(np.ndarray(values.shape, dtype, memory, strides=strides), values)
        ordered = self.xp.array(values.transpose(like.order), dtype, order="C")
        return ordered.transpose(*map(int, np.argsort(like.order))) if like.order else ordered

    def refill(self, array: Any, values: HostArray) -> Any:
        """The array with these values: the same object, where arrays can be changed."""
        array[...] = self.xp.asarray(values)
        return array

    def forward_backward(self, call: Callable[..., Any], parameters: Named, wanted: list[str], seeds: "Seeds") -> Step:
        """The step that also gives the gradients of the `wanted` inputs, and of the parameters.

        `call` takes the input arrays by name, and passes any keywords on to `fast`.
        """
        raise Unsupported(Note("mode", f"{self.name} has no gradients.", "Try mode=forward."))

    def wait(self, outputs: Any, on_gpu: bool) -> None:
        """Wait for all work on the device."""

    def wait_as_caller(self, outputs: Any, on_gpu: bool) -> None:
        """Wait only for the work that a program which goes on to use the outputs would wait for."""
        self.wait(outputs, on_gpu)

    def perturb(self, parameters: Named, factors: Factors) -> None:
        """Multiply each parameter by these factors."""

    def notes(self, model: Any, variant: str) -> list[Note]:
        """What a reader of the row should know, after the first step. Raises Unsupported if the variant did not run."""
        return []

    def check(self, made: Named, traits: list[str]) -> list[Note]:
        """As `notes`, from all the names that the recipe defined."""
        return []

    def cache_was_warm(self) -> bool:
        return False


Seeds = Callable[[str, tuple[int, ...], bool], HostArray]
"""The gradient with which the backward pass starts, for an output's name, its shape and whether it is complex."""
