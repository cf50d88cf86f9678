"""One memset for the counters of all a graph's calls."""

import numpy as np
import pytest

pytest.importorskip("cupy")

from layerbench.impls.engine.counters import SLOT_BYTES, SLOTS
from layerbench.impls.engine.gpu import GpuBackend
from support.emulator import EmulatedBackend


def test_each_slot_is_given_once():
    counters = EmulatedBackend("fp32").counters
    *slots, last = (counters.take() for _ in range(SLOTS))
    assert last is None and len({slot.ctypes.data for slot in slots}) == SLOTS - 1


@pytest.mark.gpu
@pytest.mark.parametrize(("order", "memsets"), [((0, 1, 2), 1), ((0, 1, 2, 0), 3), ((0, 1, 0), 3), ((), 0)])
def test_a_graph_clears_the_slots_that_it_uses_once_at_its_start(order, memsets):
    backend = GpuBackend("fp32", 0)
    slots = [backend.counters.take().view(np.float32).reshape(1, -1) for _ in range(3)]
    ones, total = (backend.zeros((1, SLOT_BYTES // 4)) for _ in range(2))
    backend.upload(ones, np.ones(ones.shape))
    calls = [backend.fill_bytes(total, 0)]
    for slot in (slots[index] for index in order):
        calls += [backend.fill_bytes(slot, 0), *(backend.pointwise("add", *one) for one in [(slot, slot, ones)] * 2)]
        calls.append(backend.pointwise("add", total, total, slot))
    assert backend.counters.graph(backend.stream, calls).node_count() == 1 + 3 * len(order) + memsets
    replay = backend.capture(calls)
    for _ in range(3):
        replay()
    assert (backend.download(total) == 2 * len(order)).all()
