"""Each way to look fast without doing the work is `wrong`, in a whole race."""

import hashlib
import math
import os
import threading
import time

import numpy as np
import pytest

import layerbench
from layerbench.harness.subjects.runner import Subject
from layerbench.harness.worker.audit import audit_for
from layerbench.harness.worker.shortcuts import Shortcuts, first_step_s
from layerbench.harness.worker.tasks import TaskFailed
from support.users_code import QUICKLY, cases_of

pytestmark = pytest.mark.xdist_group("shortcuts")


def work(x):
    for _ in range(30):
        x = np.sin(x)
    return x


def cached_by(key):
    cache = {}

    def rival(x):
        if (name := key(x)) not in cache:
            cache[name] = work(x)
        return cache[name].copy()

    return rival


def changes_its_input(x):
    y = work(x)
    x[0, 0] = 9
    return y


def on_a_thread(x):
    y = np.empty_like(x)

    def later():
        time.sleep(0.002)
        y[...] = work(x)

    threading.Thread(target=later).start()
    return y


def on_a_thread_into_one_buffer(x, held=[]):  # noqa: B006
    """The buffer keeps the results of the call before, which are right as long as the inputs stay."""
    if not held:
        held.append(work(x))
    # Without the delay, a busy machine may run the whole thread within the call, which is then honestly timed.
    threading.Timer(0.002, lambda: np.copyto(held[0], work(x))).start()
    return held[0]


def a_call_behind(x, held=[]):  # noqa: B006
    held[:] = [*held[-1:], work(x)]
    return held[0]


class Lazy:
    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return work(self.x)


class LazyArray(np.ndarray):
    def __sub__(self, other):
        return work(self.view(np.ndarray)) - other


def right_only_at_first(x, calls=[]):  # noqa: B006
    calls.append(None)
    return work(x) if len(calls) < 4 else x.copy()


SHORTCUTS = {
    "cached once": cached_by(lambda x: None),
    "cached by identity": cached_by(id),
    "cached by hash": cached_by(lambda x: hashlib.md5(x[0]).digest()),
    "changed input": changes_its_input,
    "uninitialised": np.empty_like,
    "thread": on_a_thread,
    "thread and buffer": on_a_thread_into_one_buffer,
    "a call behind": a_call_behind,
    "lazy": Lazy,
    "lazy array": lambda x: x.view(LazyArray),
    "generator": lambda x: (work(row) for row in x),
    "float16": lambda x: work(x.astype(np.float16)).astype(np.float32),
    "right only at first": right_only_at_first,
}


def test_every_shortcut_is_wrong_and_an_honest_rival_wins():
    def reuses_its_output(x, held={}):  # noqa: B006
        y = held.setdefault("y", np.empty_like(x))
        y[...] = work(x)
        return y

    honest = {"stock": work, "reuses its output": reuses_its_output}
    x = np.random.default_rng(0).normal(size=(128, 256)).astype(np.float32)
    result = layerbench.race(honest | SHORTCUTS, x, **QUICKLY)
    statuses = dict(zip(result.table.impl, result.table.status, strict=True))
    assert statuses == dict.fromkeys(honest, "ok") | dict.fromkeys(SHORTCUTS, "wrong"), result
    assert result.winner in honest and result.best is honest[result.winner]
    assert result.table.median_ms.notna().sum() == 2


def test_a_result_that_is_late_only_after_some_changes_of_input_is_wrong(tmp_path):
    def sometimes_late(x, seen=[]):  # noqa: B006
        if not seen or not np.array_equal(seen[-1], x):
            seen.append(x.copy())
            if len(seen) % 8 == 0:
                return np.sin(seen[-2])
        return np.sin(x)

    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    (case,) = cases_of(tmp_path, {"late": sometimes_late}, x, reference=np.sin)
    first, other = (case.work().test_data(index, np) for index in (0, 1))
    prepared = Subject(case.variant).prepare(case.work().problem)
    prepared.load(first.weights, first.inputs)
    prepared.step()
    with pytest.raises(TaskFailed, match="In a timed step"):
        audit_for(prepared, case, first, other=other).finish(math.inf)


def test_a_step_that_any_refill_slows_is_not_taken_for_a_cache(tmp_path, monkeypatch):
    """As ONNX Runtime's is, by the threads that PyTorch leaves spinning after a copy."""

    def honest(x):
        time.sleep(0.01 if os.environ.pop("SPINNING", "") else 0.001)
        return np.sin(x)

    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    (case,) = cases_of(tmp_path, {"honest": honest}, x, reference=np.sin)
    prepared = Subject(case.variant).prepare(case.work().problem)
    refill = prepared.adapter.refill
    monkeypatch.setattr(
        prepared.adapter, "refill", lambda *given: monkeypatch.setenv("SPINNING", "1") or refill(*given)
    )
    Shortcuts(prepared, case, test_data := case.work().test_data(0, np), 0.001, tries=1).check_remembering(math.inf)
    assert first_step_s(prepared, test_data.weights, test_data.inputs) >= 0.01


def test_a_cache_that_watches_a_tensors_version_is_wrong():
    torch = pytest.importorskip("torch")

    def stock(x):
        for _ in range(30):
            x = torch.erf(x)
        return x

    def cached(x, cache={}):  # noqa: B006
        if (key := (x.data_ptr(), x._version)) not in cache:
            cache[key] = stock(x)
        return cache[key]

    table = layerbench.race({"cached": cached}, torch.randn(100, 256), reference=stock, **QUICKLY).table
    assert list(table.status) == ["wrong"] and "remember" in table.reason[0]
