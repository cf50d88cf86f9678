"""NVIDIA's libraries: cuDNN 9 through our own binding and cudnn-frontend, and cuBLASLt for dense layers.

Start with the `Cudnn` class below, and then ops.py, which picks each layer's op. library.py is the binding.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from layerbench.impls.base import Arrays, Prepared, Problem, Unavailable, Unsupported, refusal
from layerbench.impls.cudnn.batch_norm import OVERFLOW, CudnnBatchNorm
from layerbench.impls.cudnn.descriptors import ALGORITHMS, MAX_STEPS, Algorithm, rnn_type_refusal
from layerbench.impls.cudnn.flags import Flags
from layerbench.impls.cudnn.library import DOWNGRADE, NOT_SUPPORTED, CudnnError, too_new_for
from layerbench.impls.cudnn.ops import make_layer_op
from layerbench.impls.cudnn.rnn.op import CudnnRnn
from layerbench.impls.cudnn.rnn.persistence import dynamic_is_hopeless, stepping_passes
from layerbench.impls.cudnn.rnn.stepwise import StepwiseRnn
from layerbench.impls.engine import gpu
from layerbench.impls.engine.engine import Engine, EngineImplementation, Transfers, autotune_ahead
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.layers import RNN
from layerbench.impls.notes import Note
from layerbench.impls.runtime import driver


class CudnnEngine(Engine):
    def results(self) -> Arrays:
        if any(isinstance(stage.op, CudnnBatchNorm) and stage.op.overflowed() for stage in self.stages):
            raise FloatingPointError(OVERFLOW)
        return super().results()


@dataclass(frozen=True)
class Cudnn(EngineImplementation):
    """Runs each layer on cuDNN or cuBLASLt, or with a note on our own kernel where they have none.

    `algo` is cuDNN's RNN algorithm. With `best`, the harness times those that `candidates` lists and takes the fastest.
    `stepwise` calls an RNN once for each time step. docs/cudnn.md describes the other options.
    """

    algo: Algorithm | Literal["best"] = "standard"
    stepwise: bool = False
    graph: bool = False
    workspace_limit_mb: int = Flags.workspace_limit_mb
    exhaustive_search: bool = False
    deterministic: bool = False
    batchnorm_spatial_persistent: bool = False
    transfers: Transfers = "none"

    def __post_init__(self) -> None:
        # Flags checks the values.
        self._flags()

    def _flags(self) -> Flags:
        return Flags(
            self.workspace_limit_mb, self.exhaustive_search, self.deterministic, self.batchnorm_spatial_persistent
        )

    def _unsupported_rnn(self, layer: RNN, steps: int, variable_lengths: bool) -> str | None:
        if layer.departure:
            return Note("layer", f"cuDNN has no RNN with {layer.departure}.", "Try impl=scan.")
        if not self.stepwise:
            too_long = Note("size", f"cuDNN takes at most {MAX_STEPS:,} steps.", "Try impl=scan.")
            return too_long if steps > MAX_STEPS else None
        if self.algo not in ("standard", "best"):
            return Note(
                "option", "A call of one time step leaves nothing to persist across.", "Try impl.algo=standard."
            )
        if variable_lengths or layer.bidirectional:
            return Note(
                "option",
                "A cell that is called step by step has one direction and one length.",
                "Try impl.stepwise=false.",
            )
        return None

    def unsupported(self, problem: Problem) -> str | None:
        network = problem.network
        if problem.device == "cpu":
            return Note("device", "cudnn runs only on a GPU.", "Try device=gpu.")
        if network.has_resets_or_mask:
            return Note("layer", "cuDNN's RNNs have no resets or masks.", "Try impl=cuda or impl=scan.")
        if not network.recurrent and self.stepwise:
            return Note("option", "This network has no RNN to call step by step.", "Try impl.stepwise=false.")
        if not network.recurrent and self.algo not in ("standard", "best"):
            return Note(
                "option", f"{self.algo} is an algorithm for RNNs, and this network has none.", "Try impl.algo=standard."
            )
        reasons = (
            self._unsupported_rnn(layer, shape[0], network.lengths_at(index) is not None)
            for index, (_, layer, shape) in enumerate(network.walk())
            if isinstance(layer, RNN)
        )
        return next(filter(None, reasons), None) or (rnn_type_refusal(problem.dtype) if network.recurrent else None)

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        """The RNN algorithms to time. `exhaustive_search` also runs here, so the measured process reads the cache."""
        network = problem.network_before_loss
        autotunes = self.exhaustive_search and network.convolves
        if autotunes:
            autotune_ahead(problem, replace(self, algo="standard").make_op)
        if self.algo == "best" and network.recurrent:
            algorithms = ["standard"] if self.stepwise else ALGORITHMS
            hopeless = dynamic_is_hopeless(problem)
            return [{"algo": algo} for algo in algorithms if not (hopeless and algo == "persist_dynamic")]
        return [{}] if autotunes else []

    def _refusal(self, error: CudnnError) -> Exception:
        if error.status not in NOT_SUPPORTED:
            return error
        advice = "impl=scan" if self.algo == "standard" else "impl.algo=best"
        return refusal("library", f"cudnn {self.algo} cannot run this case ({error}).", f"Try {advice}.")

    def make_op(self, setting: Setting[Any]) -> Op:
        layer, steps = setting.layer, setting.input_shape[0]
        if isinstance(layer, RNN) and (reason := self._unsupported_rnn(layer, steps, setting.variable_lengths)):
            raise Unsupported(reason)
        if driver.attribute("major") < 8 and (reason := too_new_for(gpu.compute_capability())):
            raise Unavailable(reason, f"Install an older one with {DOWNGRADE}.")
        if not isinstance(layer, RNN):
            return make_layer_op(setting, self._flags())
        if self.algo == "best":
            raise ValueError("algo=best must be settled by a search before it is prepared")
        try:
            return StepwiseRnn(setting) if self.stepwise else CudnnRnn(setting, self.algo)
        except CudnnError as error:
            raise self._refusal(error) from None

    def prepare(self, problem: Problem) -> Prepared:
        try:
            engine = CudnnEngine(problem, self.make_op, self.graph, self.transfers)
            if problem.network.recurrent and not self.graph:
                # A refusal can come as late as the backward pass.
                engine.step()
                engine.wait()
        except CudnnError as error:
            raise self._refusal(error) from None
        if self.algo != "standard":
            self._refuse_fallback(engine, problem)
        return engine

    def _refuse_fallback(self, engine: Engine, problem: Problem) -> None:
        for stage in engine.stages:
            stepping = stepping_passes(stage.op, stage.tensors) if isinstance(stage.op, CudnnRnn) else []
            if len(stepping) == 1 + problem.training:
                raise refusal(
                    "option",
                    f"cuDNN accepts {self.algo} for this case, but launches kernels for each time step as its "
                    "standard algorithm does.",
                    "Try impl.algo=best.",
                )
            engine.extra_notes += [
                Note("fallback", f"cuDNN's {name} pass is not persistent here: it launches for each step.")
                for name in stepping
            ]
