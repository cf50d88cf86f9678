"""What the harness needs to know about the work that a case measures, whatever kind of work that is.

The scheduler, the workers and the reports use only this interface. records/network_work.py fills it for our
networks, and subjects/work.py for a user's own model or function.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np

from layerbench.impls.base import Arrays, Device, Implementation
from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Network
from layerbench.impls.verify.check import VerificationData


@dataclass(frozen=True)
class Cost:
    """What one step takes, as far as that is known before it runs. Zero stands for unknown.

    `flop` counts its matrix products done directly, and `least_flop` those that no method can avoid.
    `padding_flop` is the part of `flop` for time steps that an RNN may skip.
    `traffic_bytes` is what it must read and write, where a roofline applies to it.
    `test_data_bytes` is one set of test data, `reference_bytes` what computing the reference adds to that on the host,
    and `device_bytes` what an implementation must hold on the device.
    """

    flop: float = 0.0
    least_flop: float = 0.0
    traffic_bytes: int = 0
    test_data_bytes: int = 0
    reference_bytes: int = 0
    device_bytes: int = 0
    padding_flop: float = 0.0


def shrinkage(turn: int) -> float:
    """A factor a little under 1, which the golden ratio keeps far from those of the turns before."""
    return 0.75 + 0.24 * (turn * 0.381966 % 1)


class Work(ABC):
    """`problem` is what the case's implementation is asked to prepare. Making a `Work` must not run a user's code."""

    problem: Any
    swaps_inputs = False
    """Whether the two sets of test data take each other's place between timed steps."""

    @property
    def network(self) -> Network | None:
        """For the reports that name layers. None for work that is not one of our networks."""
        return None

    def cost(self) -> Cost:
        return Cost()

    def reference_runs_on(self) -> tuple[str, Device] | None:
        """The framework and the device that compute the reference. None if NumPy or CuPy can."""
        return None

    def unseen_inputs(self, inputs: Arrays, turn: int) -> Arrays:
        """Inputs from the same domain that differ for each `turn`. Scalars, such as a learning rate, stay.

        A new order alone would not do, since a cache may know its inputs by their sum or their maximum.
        """

        def changed(values: HostArray) -> HostArray:
            if values.dtype.kind == "f":
                return np.roll(values, turn) * shrinkage(turn)
            return np.random.default_rng(turn).integers(int(values.max()) + 1, size=values.shape).astype(values.dtype)

        return {name: changed(values) if turn and values.ndim else values for name, values in inputs.items()}

    def why_unsupported(self, implementation: Implementation) -> str | None:
        """Why the implementation cannot run this work, if that is known without touching the device."""
        return implementation.unsupported(self.problem)

    @abstractmethod
    def test_data(self, index: int, xp: ModuleType) -> VerificationData:
        """The `index`th set of inputs, with the right results. `xp` is the framework that computes the reference."""

    def without_randomness(self) -> Self:
        """What is verified in place of work whose steps draw random numbers. Any other work gives itself."""
        return self
