"""A library's error or a lack of memory in a search costs one candidate, and the row says so."""

import time
import warnings
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from layerbench import Model
from layerbench.harness.records.network_work import NetworkWork
from layerbench.harness.worker.autotune import autotune
from layerbench.harness.worker.tasks import save_test_data
from layerbench.impls.base import Implementation, Problem, Unsupported
from layerbench.impls.failures import collecting_left_out, is_out_of_memory, warn_left_out
from layerbench.impls.layers import RNN, Dense, Network
from layerbench.impls.numpy import Numpy
from layerbench.impls.runtime.driver import CudaError
from layerbench.impls.tuning.ranking import rank
from layerbench.impls.tuning.timer import Sampling
from layerbench.impls.verify.testdata import make_test_data

PROBLEM = Problem(Network((5, 2, 3), (RNN("gru", 4),)))
CASE = SimpleNamespace(
    device="cpu", timing=SimpleNamespace(kind="latency", cold_cache=False), work=lambda: NetworkWork(PROBLEM)
)
FAILED = "cudnnRNNForward failed with CUDNN_STATUS_EXECUTION_FAILED"
FULL = [
    CudaError("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"),
    RuntimeError("cudnnCreate failed with CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("cudnnCreate failed with CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
    RuntimeError("cublasCreate_v2 failed with CUBLAS_STATUS_ALLOC_FAILED"),
    RuntimeError("cudaErrorMemoryAllocation: out of memory"),
    RuntimeError("NVRTC_ERROR_OUT_OF_MEMORY (1)"),
    RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 8 GiB"),
    type("ResourceExhaustedError", (Exception,), {})("OOM when allocating a tensor"),
    MemoryError(),
]


@pytest.mark.parametrize("error", FULL, ids=repr)
def test_each_librarys_status_for_a_lack_of_memory_is_recognised(error):
    wrapper = RuntimeError("a.cu did not compile")
    assert not is_out_of_memory(wrapper)
    wrapper.__cause__ = error
    assert is_out_of_memory(error) and is_out_of_memory(wrapper)


def test_the_real_cudnns_statuses_are_told_apart():
    pytest.importorskip("cupy")
    from layerbench.impls.cudnn.library import CudnnError

    statuses = (2000, 3000, 4000, 4003, 4004, 5000)
    assert [status for status in statuses if is_out_of_memory(CudnnError("cudnnCreate", status))] == [4003, 4004]


@pytest.mark.parametrize("error", FULL, ids=repr)
@pytest.mark.parametrize("good_steps", [0, 1, 3])
def test_a_candidate_that_lacks_memory_is_timed_once_its_rivals_are_freed(error, good_steps):
    alive = weakref.WeakSet()

    class Candidate:
        def __init__(self, name):
            self.name, self.steps = name, 0
            alive.add(self)

        def step(self):
            self.steps += 1
            if self.name == "large" and len(alive) > 1 and self.steps > good_steps:
                raise type(error)(*error.args)
            time.sleep(0.001 if self.name == "large" else 0.002)

        def wait(self):
            pass

    ranking = rank(["small", "large"], Candidate, Sampling(budget_s=0.005))
    assert (sorted(ranking.seconds), ranking.refusals) == (["large", "small"], {})


class Racer(Implementation):
    """The `quick` candidate raises the error at a stage: as it is prepared, at a step's number, or when verified."""

    def __init__(self, error, stage, rival, algo=None):
        self.error, self.stage, self.rival, self.algo = error, stage, rival, algo

    def candidates(self, problem):
        return [{"algo": self.rival}, {"algo": "quick"}]

    def prepare(self, problem):
        if self.algo == "refusing":
            raise Unsupported("Not here.")
        engine = Numpy().prepare(replace(problem, device="cpu"))
        step, steps = engine.step, iter(range(1 << 30))

        def reach(stage):
            if self.algo == "quick" and stage == self.stage:
                raise self.error

        reach("prepare")
        engine.step = lambda: (reach(next(steps)), time.sleep(0.02 * (self.algo == "slow")), step())
        if self.stage == "verify" and self.algo == "quick":
            engine.results = lambda: reach("verify")
        return engine


@pytest.fixture
def searched(tmp_path):
    save_test_data(tmp_path, 0, make_test_data(PROBLEM))

    def searched(error, stage, rival="slow"):
        return autotune(lambda options: Racer(error, stage, rival, **options), CASE, tmp_path)

    return searched


STAGES = ["prepare", 0, 1, 4, "verify"]


@pytest.mark.parametrize("stage", STAGES)
def test_the_harness_leaves_out_a_candidate_that_fails_and_notes_it(searched, stage):
    outcome = searched(RuntimeError(FAILED), stage)
    assert outcome.choice == {"algo": "slow"}
    assert outcome.notes == [f"The search left out quick, which failed: {FAILED}."]


def test_the_note_tells_a_lack_of_memory_from_a_failure(searched):
    assert searched(MemoryError(), 0).notes == ["The search left out quick, which ran out of memory: MemoryError."]


def test_if_nothing_runs_a_failure_is_not_passed_off_as_a_refusal(searched):
    with pytest.raises(RuntimeError, match=FAILED):
        searched(RuntimeError(FAILED), 0, rival="refusing")


def test_a_mistake_in_python_is_not_hidden_in_a_note(searched):
    with pytest.raises(TypeError, match="a slip"):
        searched(TypeError("a slip"), "prepare")


def test_what_an_inner_search_left_out_reaches_the_row(tmp_path):
    implementation = Mock(candidates=lambda problem: (warn_left_out("No A."), warn_left_out("No A."), [{}])[-1])
    assert autotune(lambda options: implementation, CASE, tmp_path).notes == ["No A."]


@pytest.mark.parametrize("refused", [1, 2])
def test_an_rnn_tiling_that_the_gpu_refuses_to_launch_is_left_out(monkeypatch, refused):
    pytest.importorskip("cupy")
    from layerbench.impls.cuda.rnn import tuning
    from layerbench.impls.cuda.rnn.tiling import Limits, Recurrence
    from support.emulator import EmulatedBackend

    work, limits = Recurrence("gru", 16, 2, 1, "fp16"), Limits({1: 1}, 99 << 10)
    tilings = tuning.shortlist(work, limits, 2)

    def kernel(backend, geometry):
        error = CudaError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES") if geometry.tiling in tilings[:refused] else None
        return Mock(tiling=geometry.tiling, work=work, ring_bytes=0, run=lambda *_: [Mock(side_effect=error)])

    monkeypatch.setattr(EmulatedBackend, "compile", Mock())
    monkeypatch.setattr(tuning, "GpuBackend", EmulatedBackend)
    monkeypatch.setattr(tuning, "PersistentKernel", kernel)
    if refused == len(tilings):
        with pytest.raises(CudaError):
            tuning.time_tilings(work, tilings, limits)
    else:
        with pytest.warns(UserWarning, match="left out the RNN kernel's .*OUT_OF_RESOURCES"):
            assert list(tuning.time_tilings(work, tilings, limits)) == tilings[1:]


def test_a_model_raises_memory_error_for_a_librarys_status(monkeypatch):
    monkeypatch.setattr(Numpy, "make_op", Mock(side_effect=FULL[1]))
    with pytest.raises(MemoryError, match="DEVICE_ALLOCATION_FAILED"):
        Model([Dense(2)], impl="numpy").predict([[1.0, 2.0]])


def test_other_warnings_are_still_shown():
    with pytest.warns(UserWarning, match="another"), collecting_left_out() as notes:
        warnings.warn("another", stacklevel=1)
    assert notes == []


@pytest.fixture
def auto_with(tmp_path, monkeypatch):
    """`auto.choose` among a slow path and a quick one that raises."""
    pytest.importorskip("cupy")
    from layerbench.impls import auto

    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(auto, "gpu_identity", lambda: ["one GPU"])
    monkeypatch.setattr(auto.cupy, "get_default_memory_pool", Mock())

    def choose(error, stage, among=("slow", "quick")):
        paths = {name: auto.Path(lambda graph, name=name: Racer(error, stage, None, name), None) for name in among}
        monkeypatch.setattr(auto, "PATHS", paths)
        with collecting_left_out() as notes:
            return auto.choose(PROBLEM, False, among), notes

    return choose


@pytest.mark.parametrize("stage", STAGES)
def test_auto_leaves_out_a_path_that_fails_and_says_so_again_when_it_recalls_the_choice(auto_with, stage):
    expected = "slow", [f"The search left out quick, which failed: {FAILED}."]
    assert auto_with(RuntimeError(FAILED), stage) == expected
    assert auto_with(None, "never") == expected


def test_auto_does_not_remember_a_choice_made_while_memory_was_short(auto_with):
    assert auto_with(MemoryError(), "prepare")[0] == "slow"
    assert auto_with(None, "never") == ("quick", [])


def test_auto_runs_out_of_memory_if_every_path_that_applies_does(auto_with):
    with pytest.raises(MemoryError):
        auto_with(MemoryError(), "prepare", ("refusing", "quick"))
