"""Where in one allocation to put buffers that are each in use for a span of time."""

from collections.abc import Sequence

import numpy as np

from layerbench.impls.rounding import round_up

ALIGNMENT = 256
"""In bytes. It is that of a CUDA allocation, which the libraries' workspaces need."""


def pack(sizes: Sequence[int], spans: Sequence[tuple[float, float]]) -> tuple[list[int], int]:
    """Each buffer's offset, and the size of the whole. Two whose spans have a time in common do not overlap.

    The largest go first, each into the lowest gap that holds it.
    """
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    first, last = np.array([spans[index] for index in order], float).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(order)), np.int64)
    offsets = [0] * len(order)
    for done, index in enumerate(order):
        size = round_up(sizes[index], ALIGNMENT)
        rivals = np.flatnonzero((first[:done] <= last[done]) & (last[:done] >= first[done]))
        rivals = rivals[np.argsort(starts[rivals])]
        # The gap below each rival begins where all the lower ones have ended. The last gap has no top.
        floors = np.append(0, np.maximum.accumulate(ends[rivals]))
        offsets[index] = int(floors[np.argmax(np.append(starts[rivals] - floors[:-1], size) >= size)])
        starts[done], ends[done] = offsets[index], offsets[index] + size
    return offsets, int(ends.max(initial=0))
