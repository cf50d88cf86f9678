"""Choosing tilings by the cost models alone, for callers that cannot wait for autotuning."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from statistics import fmean

from layerbench.impls.base import Unsupported, refusal
from layerbench.impls.cuda.chip import Chip, current_chip
from layerbench.impls.cuda.rnn import launch, one_step
from layerbench.impls.cuda.rnn.cost import cycles, input_cycles, library_cycles
from layerbench.impls.cuda.rnn.large_batch import launch as large_batch
from layerbench.impls.cuda.rnn.large_batch.launch import LargeBatchKernel
from layerbench.impls.cuda.rnn.large_batch.tiling import BatchGeometry, BatchTiling, geometries
from layerbench.impls.cuda.rnn.launch import PassKernel, PersistentKernel
from layerbench.impls.cuda.rnn.one_step import OneStepRnn, StepKernel, StepTiling, StepWork, is_one_step
from layerbench.impls.cuda.rnn.op import CudaRnn, input_widths, recurrences
from layerbench.impls.cuda.rnn.padded import PaddedRnn, aligned, gains_by_padding
from layerbench.impls.cuda.rnn.persistent import rnn_refusal
from layerbench.impls.cuda.rnn.planner import estimated_tiling
from layerbench.impls.cuda.rnn.tiling import Geometry, Limits, Recurrence, Tiling
from layerbench.impls.cuda.rnn.tuning import device_limits
from layerbench.impls.engine.backend import Backend
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.layers import RNN
from layerbench.impls.notes import Note


@dataclass(frozen=True)
class Pass(Recurrence):
    """A pass through a stack. If it is forward, and all the layers multiply their inputs, `inputs` has those widths."""

    inputs: tuple[int, ...] = ()


Work = Pass | StepWork
"""What one kernel does. Its tiling suits one batch size, but the compiled kernel takes any."""
AnyTiling = Tiling | BatchTiling | StepTiling
SOURCES = (launch.SOURCE, large_batch.SOURCE, one_step.SOURCE)
LARGE_BATCH_MARGIN = 1.15
"""How many times as fast the large-batch kernel must promise to be, since it has a cost model of its own."""


@dataclass(frozen=True)
class Estimator:
    """For one GPU. It runs nothing there, so the same shape always gets the same tilings."""

    limits: Limits
    chip: Chip

    @classmethod
    def of_current_gpu(cls) -> "Estimator":
        if not (chip := current_chip()).ampere:
            raise refusal("device", "Our RNN kernels need compute capability 8.0 or later.")
        return cls(device_limits(), chip)

    def pads(self, setting: Setting[RNN]) -> bool:
        """Whether the layer is worth running as a slightly larger one of aligned sizes."""
        return not is_one_step(setting) and gains_by_padding(setting)

    def works(self, setting: Setting[RNN], padded: bool) -> Sequence[Work]:
        """One for each kernel of the setting's op. Raises Unsupported."""
        if reason := rnn_refusal(setting.layer, setting.backend.dtype):
            raise Unsupported(Note(reason.code, reason.cause))
        if is_one_step(setting):
            return list(dict.fromkeys(one_step.step_works(setting)))
        setting = aligned(setting) if padded else setting
        widths = tuple(input_widths(setting))
        return [
            Pass(**asdict(work), inputs=widths if all(widths) and not work.backward else ())
            for work in recurrences(setting)
        ]

    def best(self, work: Work) -> AnyTiling:
        """Raises Unsupported. The large-batch kernel is considered only where it can multiply every input itself."""
        if isinstance(work, StepWork):
            return one_step.step_tilings(work, self.chip)[0]
        persistent = estimated_tiling(work, self.limits)
        bound = self.cycles(work, persistent) / LARGE_BATCH_MARGIN
        tilings = [one.tiling for one in geometries(work, max(work.inputs), self.limits)] if work.inputs else []
        fitting = [tiling for tiling in tilings if all(one.fits() for one in self._large(work, tiling))]
        faster = [tiling for tiling in fitting if self.cycles(work, tiling) < bound]
        return min(faster, key=partial(self.cycles, work)) if faster else persistent

    def _large(self, work: Work, tiling: BatchTiling) -> list[BatchGeometry]:
        """One for each stacked layer."""
        assert isinstance(work, Pass)
        return [BatchGeometry(work, inputs, tiling, self.limits) for inputs in work.inputs]

    def _geometry(self, work: Work, tiling: Tiling) -> Geometry:
        assert isinstance(work, Pass)
        return Geometry(work, tiling, self.limits)

    def _input_cycles(self, work: Work) -> float:
        if isinstance(work, StepWork) or not work.inputs:
            return 0.0
        return fmean(input_cycles(work, inputs, self.limits) for inputs in work.inputs)

    def cycles(self, work: Work, tiling: AnyTiling) -> float:
        """Of one time step of a layer. In a forward pass that includes the input's product."""
        if isinstance(tiling, StepTiling):
            assert isinstance(work, StepWork)
            return one_step.step_cycles(work, tiling, self.chip)
        if isinstance(tiling, BatchTiling):
            return fmean(one.cycles() for one in self._large(work, tiling))
        return cycles(self._geometry(work, tiling)) + self._input_cycles(work)

    def against_library(self, works: Sequence[Work], tilings: Sequence[AnyTiling]) -> float:
        """Our loop's time over that of a library that launches kernels at every step, or 0 for the one-step kernel."""
        theirs = sum(library_cycles(work, self.limits) for work in works if isinstance(work, Pass))
        ours = sum(map(self.cycles, works, tilings)) - sum(map(self._input_cycles, works))
        return ours / theirs if theirs else 0.0

    def group_rows(self, tiling: AnyTiling) -> int:
        """How many sequences a block works on."""
        if isinstance(tiling, BatchTiling):
            return tiling.rows * tiling.warpgroups
        return tiling.rows * (tiling.chunks if isinstance(tiling, Tiling) else 1)

    def cooperative_rows(self, work: Work, tiling: AnyTiling) -> int:
        """The batch size of the largest launch whose blocks must all run at once, or 0 if they need not."""
        if isinstance(tiling, BatchTiling):
            return self._large(work, tiling)[0].resident_groups * self.group_rows(tiling)
        if isinstance(tiling, Tiling) and tiling.route == "global":
            return self._geometry(work, tiling).resident_groups * self.group_rows(tiling)
        return 0

    def compile(self, backend: Backend, work: Work, tiling: AnyTiling) -> None:
        """Into the cache on disk, where `make_op` finds it. Several threads may call this at once."""
        assert isinstance(backend, GpuBackend)
        if isinstance(tiling, StepTiling):
            assert isinstance(work, StepWork)
            backend.compile(one_step.SOURCE, one_step.defines(work, tiling))
        elif isinstance(tiling, BatchTiling):
            for geometry in self._large(work, tiling):
                backend.compile(large_batch.SOURCE, large_batch.defines(geometry))
        else:
            backend.compile(launch.SOURCE, launch.defines(self._geometry(work, tiling)))

    def make_op(self, setting: Setting[RNN], padded: bool, tilings: Sequence[AnyTiling]) -> Op:
        """`tilings` has one for each of `works`."""
        backend, chosen = setting.backend, dict(zip(self.works(setting, padded), tilings, strict=True))
        assert isinstance(backend, GpuBackend)

        def step_kernel(work: StepWork) -> StepKernel:
            tiling = chosen[work]
            assert isinstance(tiling, StepTiling)
            return StepKernel(backend, work, tiling)

        if is_one_step(setting):
            return OneStepRnn(setting, step_kernel)
        passes = {work.backward: (work, tiling) for work, tiling in chosen.items() if isinstance(work, Pass)}

        @cache
        def projecting(inputs: int) -> LargeBatchKernel | None:
            work, tiling = passes[False]
            if isinstance(tiling, BatchTiling):
                return LargeBatchKernel(backend, BatchGeometry(work, inputs, tiling, self.limits))
            return None

        def kernel(work: Recurrence) -> PassKernel:
            planned, tiling = passes[work.backward]
            if planned.inputs and (large := projecting(planned.inputs[0])):
                return large
            assert isinstance(tiling, Tiling)
            return PersistentKernel(backend, Geometry(work, tiling, self.limits))

        make = partial(CudaRnn, kernel_for=kernel, projecting_for=lambda work, inputs: projecting(inputs))
        return PaddedRnn(setting, backend, make) if padded else make(setting)
