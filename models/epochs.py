"""One pass over a data set, in steps that the device runs without the host, and the figures that it gives."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from layerbench.impls.base import GRAD
from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Calls
from layerbench.impls.engine.chain import Chain
from layerbench.impls.engine.training import Batch, Control, Objective, open_kernels
from layerbench.impls.layers import Network
from layerbench.models.feed import Feed, open_feed
from layerbench.models.runtime import Runtime
from layerbench.models.samples import Samples
from layerbench.models.steps import Step

LOOK_SECONDS = 0.4
"""About how often the host waits for the device, to see how far it is."""
MAX_PACE_GROWTH = 16
Figures = dict[str, float]
Watcher = Callable[[int, Figures], None]
"""Is given the samples done so far, and the figures over them."""


class Pass:
    """Evaluates the weights that are loaded into `chain`. The network ends before a softmax or sigmoid of the loss."""

    def __init__(
        self, runtime: Runtime, chain: Chain, objective: Objective, samples: Samples, feed: Feed | None = None
    ) -> None:
        self.chain, self._backend, self._objective, self._samples = chain, runtime.backend, objective, samples
        self._batch = chain.network.batch_size
        self._padded_output = chain.network.lengths_at(len(chain.network.layers)) is not None
        self._kernels = open_kernels(self._backend)
        self._picked = self._backend.zeros((self._batch,), "int")
        self._control = np.zeros(len(Control))
        self._control[[Control.LOSS_SCALE, Control.FACTOR]] = 1
        # Last, so that it knows how much memory the chain has left.
        self.feed = feed or open_feed(self._backend, samples, self._batch)
        self._steps: dict[int, Step] = {}
        self._pace = 1

    def _through_loss(self, chain: Chain, count: int) -> Calls:
        x, y, dy = chain.inputs["x"], chain.outputs["y"], chain.inputs.get(GRAD + "y")
        batch = Batch(count, self._picked, x, chain.lengths, y, dy, self._padded_output)
        yield self._kernels.gather(batch, self.feed.source)
        yield from chain.forward()
        yield self._kernels.loss(self._objective, batch, self.feed.source)

    def _make_step(self, count: int) -> Step:
        return Step(self.chain, partial(self._through_loss, self.chain, count))

    def _run(self, rows: HostArray) -> None:
        """Whole batches, or one short one."""
        count = min(self._batch, len(rows))
        if count not in self._steps:
            self._steps[count] = self._make_step(count)
        step, lengths = self._steps[count], self._samples.x.lengths
        if lengths is None or not step.needs_lengths:
            step.run(len(rows) // count)
            return
        for batch in rows.reshape(-1, count):
            step.run_with(lengths[batch].tolist())

    def _figures(self, rows: HostArray) -> Figures:
        loss, metric = self._backend.download(self._kernels.totals).sum(0)
        shape, lengths = self._samples.y.sample_shape, self._samples.y.lengths
        terms = len(rows) * math.prod(shape) if lengths is None else int(lengths[rows].sum()) * math.prod(shape[1:])
        return {
            "loss": float(loss / terms),
            "mae" if self._objective in ("mse", "mae") else "accuracy": float(metric / terms),
        }

    def run(self, order: HostArray | None = None, watch: Watcher | None = None) -> Figures:
        order = np.arange(len(self._samples)) if order is None else order
        self._control[Control.POSITION] = 0
        self._backend.upload(self._kernels.control, self._control)
        self._backend.clear(self._kernels.totals)()
        done = unseen = 0
        looked = time.perf_counter()
        try:
            for ready in self.feed.epoch(order):
                end = done + ready
                while done < end:
                    # Just before a launch, so that the device has worked while the next chunk was read.
                    if unseen >= self._pace:
                        figures = self._figures(order[:done])
                        if watch:
                            watch(done, figures)
                        looked, seconds = time.perf_counter(), time.perf_counter() - looked
                        self._pace, unseen = max(1, int(unseen * min(MAX_PACE_GROWTH, LOOK_SECONDS / seconds))), 0
                    steps = min((end - done) // self._batch, self._pace - unseen)
                    rows = order[done : done + steps * self._batch if steps else end]
                    self._run(rows)
                    done, unseen = done + len(rows), unseen + max(1, steps)
        finally:
            self._control = self._backend.download(self._kernels.control)
        return self._figures(order)


def before_loss(network: Network, objective: Objective) -> Network:
    return replace(network, layers=network.layers[:-1]) if objective in ("softmax", "sigmoid") else network
