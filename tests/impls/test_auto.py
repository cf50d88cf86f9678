"""auto's choice and its cache, with stand-ins for the GPU's paths."""

import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

pytest.importorskip("cupy")

from layerbench.impls import auto
from layerbench.impls.base import Implementation, Problem, Unsupported
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import RNN, Network
from layerbench.impls.numpy import Numpy
from support.emulator import emulating, needs_compiler
from support.networks import CHAINS

PROBLEM = Problem(Network((20, 2, 3), (RNN("gru", 4),)), device="gpu")


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    """The names of the stand-ins that have been prepared."""
    names = []

    def path(name, delay=0.0, wrong=False):
        class StandIn(Implementation):
            def __init__(self, graph):
                pass

            def unsupported(self, problem):
                return "Not here." if name == "refusing" else None

            def prepare(self, problem):
                names.append(name)
                engine = Numpy().prepare(replace(problem, device="cpu"))
                step = engine.step
                engine.step = lambda: None if wrong else (time.sleep(delay), step())
                return engine

        return name, auto.Path(StandIn, None)

    paths = dict([path("slow", 0.1), path("wrong", wrong=True), path("refusing"), path("quick")])
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(auto, "PATHS", paths)
    monkeypatch.setattr(auto, "gpu_identity", lambda: ["one GPU"])
    monkeypatch.setattr(auto.cupy, "get_default_memory_pool", Mock())
    return names


def with_steps(steps):
    return replace(PROBLEM, network=replace(PROBLEM.network, input_shape=(steps, 2, 3)))


def test_it_keeps_the_fastest_that_verifies(prepared):
    assert auto.choose(PROBLEM, True, list(auto.PATHS)) == "quick"


def test_it_says_why_nothing_could_run(prepared):
    with pytest.raises(Unsupported, match=r"refusing: Not here\. wrong was wrong: y holds NaN"):
        auto.choose(PROBLEM, True, ["wrong", "refusing"])


def test_a_hopeless_persist_dynamic_is_tried_only_if_nothing_else_is(prepared, monkeypatch):
    monkeypatch.setitem(auto.PATHS, auto.DYNAMIC, auto.PATHS["quick"])
    monkeypatch.setattr(auto, "dynamic_is_hopeless", lambda problem: problem.dtype == "fp64")
    assert auto.choose(PROBLEM, True, ["slow", auto.DYNAMIC]) == auto.DYNAMIC
    hopeless = replace(PROBLEM, dtype="fp64")
    assert auto.choose(hopeless, True, ["slow", auto.DYNAMIC]) == "slow"
    assert auto.choose(hopeless, True, [auto.DYNAMIC]) == auto.DYNAMIC


def test_it_searches_again_only_when_something_that_matters_changes(prepared, monkeypatch):
    def searches(problem):
        prepared.clear()
        auto.choose(problem, True, ["quick"])
        return bool(prepared)

    assert searches(PROBLEM)
    assert not any(searches(same) for same in (PROBLEM, with_steps(17), with_steps(32), replace(PROBLEM, seed=5)))
    assert all(map(searches, (with_steps(33), replace(PROBLEM, dtype="fp64"), replace(PROBLEM, mode="train_step"))))
    for name in ("gpu_identity", "cudnn_version", "cublas_version", "read_source"):
        monkeypatch.setattr(auto, name, lambda *_: "another")
        assert searches(PROBLEM)


def test_layers_that_would_fuse_are_tried_together_and_all_take_the_winners_path(monkeypatch):
    trials = []

    def choose(problem, graph, among):
        trials.append((len(problem.network.layers), problem.mode))
        return "cudnn"

    monkeypatch.setattr(auto, "choose", choose)
    network, implementation = CHAINS["cnn"], auto.Auto()
    paths = [
        implementation.path_for(
            Setting(Mock(dtype="fp32"), layer, shape, True, following=network.layers[index + 1 :], wants_dx=index > 0)
        )
        for index, (_, layer, shape) in enumerate(network.walk())
    ]
    assert paths == [*6 * ["cudnn"], "cuda", "cudnn", "cuda"]
    assert trials == [(3, "train_step"), (3, "forward_backward"), (1, "forward_backward")]


@needs_compiler
def test_the_search_gives_a_path_for_each_op_and_the_note_names_them(monkeypatch):
    problem = Problem(CHAINS["cnn"], "fp32", "train_step", "gpu")
    monkeypatch.setattr(auto, "choose", lambda problem, graph, among: "cuda")
    with emulating():
        (options,) = auto.Auto().candidates(problem)
        monkeypatch.setattr(auto, "choose", Mock(side_effect=AssertionError("searched again")))
        engine = auto.Auto(graph=False, **options).prepare(problem)
    assert options == {"paths": ["cuda"] * len(engine.stages)}
    assert engine.notes()[0].startswith("auto chose cuda for Conv2D + Activation + Pool, cuda for ")
