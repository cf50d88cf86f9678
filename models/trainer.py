"""Epochs that also update the weights."""

import math
from functools import partial

import numpy as np

from layerbench.impls.base import Arrays
from layerbench.impls.dtypes import ITEM_BYTES, HostArray, host_type
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.chain import Chain
from layerbench.impls.engine.optimizers import Optimizer
from layerbench.impls.engine.training import Control, Objective, Parameters
from layerbench.impls.layers import Network, prefixed, under
from layerbench.models.checkpoint import TrainingState
from layerbench.models.epochs import Figures, Pass, Watcher
from layerbench.models.feed import Feed
from layerbench.models.runtime import Runtime
from layerbench.models.samples import Samples
from layerbench.models.shapes import network_for, sample_of
from layerbench.models.steps import Step, cudnn_rnns

MIN_LOSS_SCALE = 2.0**-16


class Diverged(FloatingPointError):
    """Training made the loss or a weight infinite or NaN."""


def _dropout_seed(seed: int, epoch: int) -> int:
    return int(np.random.default_rng([seed, epoch, 1]).integers(1 << 30))


class Trainer(Pass):
    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        objective: Objective,
        samples: Samples,
        optimizer: Optimizer,
        seed: int,
        weights: Arrays,
        state: TrainingState,
        feed: Feed | None = None,
    ) -> None:
        self._runtime, self._optimizer, self._seed, self._state = runtime, optimizer, seed, state
        self.epochs, self._scales_loss = state.epochs, runtime.dtype == "fp16"
        chain = runtime.chain(network, training=True, seed=_dropout_seed(seed, state.epochs))
        chain.load(weights)

        def wide(arrays: Arrays) -> Array:
            flat = runtime.backend.zeros((chain.layout.size,), "wide")
            if arrays:
                runtime.backend.upload(flat, chain.layout.pack(arrays, host_type(runtime.dtype)))
            return flat

        master = wide(weights) if ITEM_BYTES[runtime.dtype] == 2 else None
        moments = tuple(wide(under(f"{name}.", state.moments)) for name in optimizer.moments)
        self._parameters = Parameters(chain.weights, chain.dweights, master, moments)
        self._short: Chain | None = None
        if network.weight_shapes() != network.trainable_shapes() and (count := len(samples) % network.batch_size):
            # Batch norm would see the zeros that fill up a short batch.
            shorter = network_for(network.layers, sample_of(network.input_shape), count, network.lengths is not None)
            self._short = runtime.chain(shorter, True, _dropout_seed(seed, state.epochs) + len(network.layers))
        super().__init__(runtime, chain, objective, samples, feed)
        self._control[[Control.STEPS, Control.CLEAN_STEPS]] = state.steps, state.clean_steps
        if self._scales_loss:
            self._control[Control.LOSS_SCALE] = state.loss_scale

    @property
    def lasts_one_epoch(self) -> bool:
        """cuDNN seeds its dropout only when the op is made, so a resumed run is the same only if each epoch is new."""
        chains = [self.chain] if self._short is None else [self.chain, self._short]
        return any(rnn != rnn.without_dropout() for chain in chains for rnn in cudnn_rnns(chain))

    def _make_step(self, count: int) -> Step:
        if self._short and count < self._batch:
            return Step(self._short, partial(self._bind, self._short, count), graph=False)
        return Step(self.chain, partial(self._bind, self.chain, count))

    def _bind(self, chain: Chain, count: int) -> Calls:
        # Another chain may lay its weights out differently. Once an epoch, they can go by way of the host.
        if chain is not self.chain:
            yield lambda: chain.load(self.chain.read_weights())
        yield from self._through_loss(chain, count)
        yield from chain.backward()
        if chain is not self.chain:
            yield partial(self._take_gradients, chain)
        yield from self._kernels.update(self._optimizer, self._parameters, self._scales_loss)

    def _take_gradients(self, other: Chain) -> None:
        chain, wide = self.chain, host_type(self._backend.dtype)
        self._backend.upload(chain.dweights, chain.layout.pack(other.read_gradients(), wide))
        self._backend.upload(chain.statistics, chain.statistics_layout.pack(other.read_weights(), wide))

    def _diverged(self, what: str) -> Diverged:
        advice = "a lower learning_rate, a clip_norm, or inputs and targets scaled to about 1"
        return Diverged(f"Training diverged in epoch {self.epochs + 1}: {what}. Try {advice}.")

    def epoch(self, shuffle: bool, watch: Watcher) -> Figures:
        def checked(done: int, figures: Figures) -> None:
            if not math.isfinite(figures["loss"]):
                raise self._diverged(f"the loss is {figures['loss']}")
            watch(done, figures)

        count = len(self._samples)
        order = np.random.default_rng([self._seed, self.epochs, 2]).permutation(count) if shuffle else None
        self._backend.restart_dropout(_dropout_seed(self._seed, self.epochs))
        self._control[Control.RATE] = self._optimizer.learning_rate * self._optimizer.decay**self.epochs
        self._control[Control.SKIPPED] = 0
        checked(count, figures := self.run(order, checked))
        if self._control[Control.LOSS_SCALE] < MIN_LOSS_SCALE:
            raise self._diverged("the gradients overflow fp16 at every loss scale")
        self.epochs += 1
        return figures | ({"skipped_steps": float(self._control[Control.SKIPPED])} if self._scales_loss else {})

    def _named(self, flat: Array) -> dict[str, HostArray]:
        return self.chain.layout.views(self._backend.download(flat))

    def weights(self) -> dict[str, HostArray]:
        master = self._parameters.master
        weights = self.chain.read_weights() | ({} if master is None else self._named(master))
        if not all(np.isfinite(weight).all() for weight in weights.values()):
            raise Diverged(
                f"Training diverged by epoch {self.epochs}: a weight is not finite. Try a lower learning_rate."
            )
        return weights

    def state(self) -> TrainingState:
        moments: dict[str, HostArray] = {}
        for name, flat in zip(self._optimizer.moments, self._parameters.moments, strict=True):
            moments |= prefixed(f"{name}.", self._named(flat))
        steps, scale, clean = self._control[[Control.STEPS, Control.LOSS_SCALE, Control.CLEAN_STEPS]].tolist()
        scale = scale if self._scales_loss else self._state.loss_scale
        return TrainingState(self.epochs, int(steps), scale, int(clean), moments)
