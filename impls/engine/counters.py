"""Workspaces so small that they hold only a kernel's counters, which cuDNN clears with a memset before each launch.

In a CUDA graph such a memset holds the next kernel up by about 4 µs. If each call has counters of its own, one memset
at the graph's start can clear them all.
"""

from collections import Counter
from collections.abc import Sequence

from layerbench.impls.engine.backend import Array, Backend, Call
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.capture import bypass, zero_fills
from layerbench.impls.runtime.libraries import address

SLOT_BYTES, SLOTS = 256, 256


class Counters:
    """One allocation of slots. The first is never given out, so only the memset of the whole begins there."""

    def __init__(self, backend: Backend) -> None:
        self._slots, self._taken = backend.zeros((SLOTS, SLOT_BYTES), "byte"), 1

    def take(self) -> Array | None:
        """A slot for one call alone, which must clear it before any other use. None if all are taken."""
        if self._taken == SLOTS:
            return None
        self._taken += 1
        return self._slots[self._taken - 1]

    def graph(self, stream: int, calls: Sequence[Call]) -> driver.Graph:
        clear = driver.on_stream(stream, "cuMemsetD8Async", driver.pointer(self._slots), 0, self._taken * SLOT_BYTES)
        graph, start = driver.Graph(stream, [clear, *calls]), address(self._slots) or 0
        slots = {node: (target - start) // SLOT_BYTES for node, target in zero_fills(graph).items()}
        # A call that the graph repeats needs its slot cleared each time.
        uses = Counter(slots.values())
        needless = [node for node, slot in slots.items() if 0 < slot < SLOTS and uses[slot] == 1]
        for node in needless if len(needless) > 1 else [node for node, slot in slots.items() if slot == 0]:
            bypass(graph, node)
        return graph
