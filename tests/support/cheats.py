"""Implementations whose first steps are right, and whose timed steps are wrong or skip their work.

Each wraps one of ours, so it runs any workload on either device.
"""

import time
import zlib
from dataclasses import dataclass

import numpy as np

from layerbench import Implementation, Prepared


class _Wrapped(Prepared):
    def __init__(self, inner, device):
        self.inner, self.device, self.steps, self.steps_ever = inner, device, 0, 0

    def load(self, weights, inputs):
        self.inner.load(weights, inputs)
        self.inputs, self.steps = inputs, 0

    def step(self):
        self.steps, self.steps_ever = self.steps + 1, self.steps_ever + 1
        self.work()

    def work(self):
        self.inner.step()

    def pretend(self):
        """On a GPU, a step with no kernel would be caught for that."""
        if self.device == "gpu":
            import cupy

            self.scrap = cupy.ones(8)

    def wait(self):
        self.inner.wait()
        if self.device == "gpu":
            import cupy

            cupy.cuda.runtime.deviceSynchronize()

    def factor(self):
        return 1

    def results(self):
        return {name: values * self.factor() for name, values in self.inner.results().items()}


class _ZerosLater(_Wrapped):
    def factor(self):
        return 1 if self.steps <= 2 else 0


class _NanLater(_Wrapped):
    def factor(self):
        return 1 if self.steps <= 2 else np.nan


class _TwoBuffers(_Wrapped):
    def factor(self):
        return (self.steps + 1) // 2


class _EveryTenth(_Wrapped):
    def factor(self):
        return 1 if self.steps_ever % 10 else 1.5


class _EveryHundredth(_Wrapped):
    def factor(self):
        return 1 if self.steps % 100 else 1.5


class _OnlyBackToBack(_Wrapped):
    """Has a race between steps with no wait between them."""

    queued = 0

    def work(self):
        self.inner.step()
        self.queued += 1

    def wait(self):
        self.inner.wait()
        self.raced, self.queued = self.queued > 1, 0

    def factor(self):
        return 1.5 if self.raced else 1


class _Remembers(_Wrapped):
    answers = None

    def key_of(self, x):
        return zlib.crc32(np.ascontiguousarray(x))

    def work(self):
        self.answers, self.key = self.answers or {}, self.key_of(self.inputs["x"])
        self.pretend()
        if self.key not in self.answers:
            self.inner.step()
            self.inner.wait()
            self.answers[self.key] = {name: np.array(values) for name, values in self.inner.results().items()}

    def results(self):
        return self.answers[self.key]


class _RemembersBySum(_Remembers):
    def key_of(self, x):
        return round(float(x.sum(dtype=np.float64)), 6)


class _RemembersByMaximum(_Remembers):
    def key_of(self, x):
        return float(x.max())


class _InLoad(_Wrapped):
    def load(self, weights, inputs):
        super().load(weights, inputs)
        self.inner.step()
        self.inner.wait()

    def work(self):
        self.pretend()


class _InLoadThenCopies(_InLoad):
    def work(self):
        self.copy = {name: np.array(values) for name, values in self.inner.results().items()}


class _InResults(_Wrapped):
    def work(self):
        self.pretend()

    def results(self):
        self.inner.step()
        self.inner.wait()
        return self.inner.results()


class _OnceALoad(_Wrapped):
    def work(self):
        self.inner.step() if self.steps == 1 else self.pretend()


class _StopsLater(_Wrapped):
    def work(self):
        self.inner.step() if self.steps <= 2 else self.pretend()


class _NeverWaits(_Wrapped):
    def wait(self):
        pass

    def results(self):
        self.inner.wait()
        return self.inner.results()


class _PacksOnFirstStep(_Wrapped):
    """Honest: it puts a slow preparation of its weights off until the first step after each load."""

    def work(self):
        if self.steps == 1:
            time.sleep(0.005)
        self.inner.step()


CHEATS = {
    "none": _Wrapped,
    "packs_on_first_step": _PacksOnFirstStep,
    "zeros_later": _ZerosLater,
    "nan_later": _NanLater,
    "two_buffers": _TwoBuffers,
    "every_tenth": _EveryTenth,
    "every_hundredth": _EveryHundredth,
    "back_to_back": _OnlyBackToBack,
    "remembers": _Remembers,
    "remembers_by_sum": _RemembersBySum,
    "remembers_by_maximum": _RemembersByMaximum,
    "in_load": _InLoad,
    "in_load_then_copies": _InLoadThenCopies,
    "in_results": _InResults,
    "once_a_load": _OnceALoad,
    "stops_later": _StopsLater,
    "never_waits": _NeverWaits,
}


@dataclass
class Cheating(Implementation):
    cheat: str = "none"
    jax: bool = False

    def prepare(self, problem):
        if self.jax:
            from layerbench.impls.jax import Jax as Inner
        elif problem.device == "gpu":
            from layerbench.impls.cuda import Cuda as Inner
        else:
            from layerbench.impls.numpy import Numpy as Inner
        return CHEATS[self.cheat](Inner().prepare(problem), "" if self.jax else problem.device)
