"""How gradients change the weights. The formulas are PyTorch's; training.cu and training_cpu.py carry them out."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Self

from layerbench.impls.advice import need_known

FRACTIONS = ("momentum", "rho", "beta1", "beta2")


@dataclass(frozen=True)
class Optimizer:
    """`clip_norm` scales all the gradients down together, until their norm is at most that.

    Epoch n of a model's life, from 0, has the learning rate `learning_rate * decay ** n`.
    """

    learning_rate: float = 1e-3
    clip_norm: float | None = field(default=None, kw_only=True)
    decay: float = field(default=1.0, kw_only=True)

    def __new__(cls, *_: object, **options: object) -> Self:
        need_known(cls.__name__, options, [one.name for one in fields(cls)])
        return super().__new__(cls)

    @property
    def moments(self) -> tuple[str, ...]:
        """The running averages that it keeps for each weight."""
        return ()

    def __post_init__(self) -> None:
        for name in (one.name for one in fields(self)):
            value = getattr(self, name)
            number = float(value) if isinstance(value, Real) else math.nan
            if name in FRACTIONS:
                valid, advice = 0 <= number < 1, "from 0 to below 1"
            elif name == "decay":
                valid, advice = 0 < number <= 1, "above 0 and up to 1"
            else:
                valid, advice = 0 < number < math.inf or (name == "clip_norm" and value is None), "above 0"
            if not valid:
                raise ValueError(f"{type(self).__name__}'s {name} is {value!r}. Use a number {advice}.")


@dataclass(frozen=True)
class SGD(Optimizer):
    """`m = momentum m + g;  w -= learning_rate m`."""

    learning_rate: float = 0.01
    momentum: float = 0.0

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """`v = rho v + (1 - rho) g²;  w -= learning_rate g / (√v + epsilon)`."""

    rho: float = 0.9
    epsilon: float = 1e-8

    @property
    def moments(self) -> tuple[str, ...]:
        return ("square",)


@dataclass(frozen=True)
class Adam(Optimizer):
    """`w -= learning_rate m / (√v + epsilon)`, with m and v the unbiased running averages of g and g²."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mean", "square")


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "rmsprop": RMSProp, "adam": Adam}
