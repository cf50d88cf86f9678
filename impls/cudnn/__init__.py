"""cuDNN 9's RNN calls, through our own binding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from layerbench.impls.base import Implementation, Prepared, Problem, Unsupported
from layerbench.impls.cudnn.descriptors import ALGORITHMS, MAX_STEPS, Algorithm
from layerbench.impls.cudnn.library import NOT_SUPPORTED, CudnnError
from layerbench.impls.cudnn.persistence import stepping_passes
from layerbench.impls.cudnn.rnn import CudnnRnn
from layerbench.impls.cudnn.stepwise import StepwiseRnn
from layerbench.impls.engine.engine import Engine


@dataclass(frozen=True)
class Cudnn(Implementation):
    """`algo=best` is settled by the harness's search among `candidates`."""

    algo: Algorithm | Literal["best"] = "standard"
    stepwise: bool = False
    graph: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        network = problem.network
        if problem.device == "cpu":
            return "cudnn runs only on a GPU. Try device=gpu."
        if not self.stepwise:
            return (
                f"cuDNN takes at most {MAX_STEPS:,} steps. Try impl=scan."
                if network.input_shape[0] > MAX_STEPS
                else None
            )
        if self.algo not in ("standard", "best"):
            return "A call of one time step leaves nothing to persist across. Try impl.algo=standard."
        if network.lengths is not None or any(layer.bidirectional for layer in network.layers):
            return "A cell that is called step by step has one direction and one length. Try impl.stepwise=false."
        return None

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        return [{"algo": algo} for algo in (["standard"] if self.stepwise else ALGORITHMS) if self.algo == "best"]

    def prepare(self, problem: Problem) -> Prepared:
        if self.algo == "best":
            raise ValueError("algo=best must be settled by a search before it is prepared")
        try:
            engine = Engine(
                problem, StepwiseRnn if self.stepwise else partial(CudnnRnn, algorithm=self.algo), self.graph
            )
            if not self.graph:
                # A refusal can come as late as the backward pass.
                engine.step()
                engine.wait()
        except CudnnError as error:
            if error.status not in NOT_SUPPORTED:
                raise
            advice = "impl=scan" if self.algo == "standard" else "impl.algo=best"
            raise Unsupported(f"cudnn {self.algo} cannot run this case ({error}). Try {advice}.") from None
        if self.algo != "standard":
            self._refuse_fallback(engine, problem)
        return engine

    def _refuse_fallback(self, engine: Engine, problem: Problem) -> None:
        for stage in engine.stages:
            assert isinstance(stage.op, CudnnRnn)
            stepping = stepping_passes(stage.op, stage.tensors)
            if len(stepping) == 1 + problem.training:
                raise Unsupported(
                    f"cuDNN accepts {self.algo} for this case, but launches kernels for each time step as its "
                    "standard algorithm does. Try impl.algo=best."
                )
            engine.remarks += [
                f"cuDNN's {name} pass is not persistent here: it launches for each step." for name in stepping
            ]
