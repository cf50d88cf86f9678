"""What every layer can say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import ClassVar, Literal, Self

from layerbench.impls.advice import need_known

Shape = tuple[int, ...]
KINDS = {2: "vectors", 3: "sequences", 4: "images"}


def batch_axis(shape: Shape) -> int:
    return 1 if len(shape) == 3 else 0


class Layer(ABC):
    """A frozen description. Bad arguments, and inputs that it cannot take, raise ValueError with advice."""

    with_lengths: ClassVar[Literal["refuses", "ignores", "follows", "ends"]] = "refuses"
    """Given sequences of several lengths, it cannot run, or treats padding as data, or reads the lengths, or reads
    them and gives an output that has none."""

    def __new__(cls, *_: object, **options: object) -> Self:
        if options and is_dataclass(cls):
            need_known(cls.__name__, options, [one.name for one in fields(cls)])
        return super().__new__(cls)

    @abstractmethod
    def output_shape(self, input_shape: Shape) -> Shape: ...

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        """The weights that have gradients."""
        return {}

    def statistic_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        """The weights that a training pass updates itself. They are kept in float32 even for 16-bit types."""
        return {}

    def state_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        """The states that are inputs and outputs of the network."""
        return {}

    def multiplications(self, input_shape: Shape) -> int:
        """In the matrix products of a forward pass."""
        return 0

    def without_dropout(self) -> Self:
        return self

    def _need_rank(self, input_shape: Shape, *ranks: int) -> None:
        if len(input_shape) not in ranks:
            wanted, given = " or ".join(KINDS[rank] for rank in ranks), KINDS.get(len(input_shape), "an input")
            raise ValueError(
                f"{type(self).__name__} takes {wanted}, not {given} of shape {input_shape}. Put a Reshape before it."
            )

    def _need_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not all(
                isinstance(one, Integral) and int(one) > 0
                for one in (value if isinstance(value, tuple) and value else (value,))
            ):
                raise ValueError(f"{type(self).__name__}'s {name} is {value!r}. Use whole numbers from 1.")

    def _need_one_of(self, name: str, choices: Collection[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ValueError(f"{type(self).__name__}'s {name} is {value!r}. Use one of {', '.join(choices)}.")
