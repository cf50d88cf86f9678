"""All that the drop-ins ask of a GPU. Everything above this runs on any device, and so in the emulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from layerbench.impls.base import Prepared, Problem, Unavailable
from layerbench.impls.engine.backend import Array, Backend, Call, Kind
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.engine.placement import MakeOp
from layerbench.impls.layers import RNN, Shape
from layerbench.impls.notes import Note
from layerbench.impls.verify.check import VerificationData, verify

if TYPE_CHECKING:
    from layerbench.impls.cuda.rnn.estimator import Estimator

PATHS = ("cuda", "cudnn standard", "cudnn persist_static", "cudnn persist_dynamic", "cudnn persist_small_h")
"""Those of auto's paths that store matrices as (outputs, inputs)."""


class Device(ABC):
    """One device, computing in one type. gpu.py has the real one."""

    backend: Backend

    @abstractmethod
    def claim_thread(self) -> None:
        """Let a thread that has not used any device use this one."""

    @abstractmethod
    def identity(self) -> object:
        """What a choice depends on beside the work, as JSON."""

    @abstractmethod
    def estimator(self) -> "Estimator":
        """Raises Unsupported if our kernels cannot run here."""

    @abstractmethod
    def check(self, problem: Problem, make_op: MakeOp, test_data: VerificationData | None) -> str | None:
        """Run the problem in memory of its own, and say what is wrong with the results. Without data, only run it."""

    @abstractmethod
    def choose(self, problem: Problem, among: Sequence[str]) -> str:
        """The fastest path that verifies, found by autotuning. Raises Unsupported."""

    @abstractmethod
    def make_op(self, path: str, setting: Setting[RNN]) -> Op:
        """An autotuned op."""

    @abstractmethod
    def view(self, address: int, shape: Shape, kind: Kind = "value") -> Array:
        """An array over memory that it does not keep alive."""

    @abstractmethod
    def launch(self, stream: int, workspace: int, op: Op, bind: Callable[..., Sequence[Call]], *given: object) -> None:
        """Queue the calls of `bind(stream, *given)` on the stream. Call it only from within `run`.

        `workspace` is as in `Addresses`.
        """

    def run(self, stream: int, work: Callable[[int], None], key: Hashable = None) -> None:
        """Queue what `work(stream)` would. Work with a `key` may be replayed, in place of any with that key."""
        work(stream)

    def replay(self, stream: int, key: Hashable) -> bool:
        """Replay the work of this key, if that is all that `run` would do. It spares a caller describing the work."""
        return False


def check_engine(engine: Prepared, problem: Problem, test_data: VerificationData | None) -> str | None:
    """`Device.check`, once the device has made its engine."""
    if test_data is not None:
        return verify(engine, problem, test_data).failure
    engine.step()
    engine.wait()
    return None


@contextmanager
def needing_cupy() -> Iterator[None]:
    """Around the import of gpu.py. It turns a missing CuPy into Unavailable."""
    try:
        yield
    except ImportError as error:
        cause = f"CuPy cannot be imported ({error})."
        raise Unavailable(Note("library", cause, "Install the cuda12 or cuda13 extra.")) from error
