"""Getting a data set to the device: once where it fits, and otherwise a chunk at a time while the device works."""

import math
from collections.abc import Iterator

import numpy as np

from layerbench.impls.dtypes import ITEM_BYTES, HostArray
from layerbench.impls.engine.backend import Array, Backend
from layerbench.impls.engine.cpu import CpuBackend
from layerbench.impls.engine.training import Source
from layerbench.models.samples import Column, Samples, library_of, to_host

CHUNK_BYTES = 1 << 24
SHARE_OF_FREE_MEMORY = 0.7


def room(backend: Backend) -> float:
    """The bytes that a data set may take. On a CPU none, since a converted copy would be no nearer than the user's."""
    if isinstance(backend, CpuBackend):
        return 0
    import cupy

    return float(
        SHARE_OF_FREE_MEMORY * (cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())
    )


def _sample_bytes(backend: Backend, samples: Samples) -> int:
    values = math.prod(samples.x.sample_shape) + math.prod(samples.y.sample_shape)
    return values * max(4, ITEM_BYTES[backend.dtype])


class Feed:
    """All of the samples, on the device."""

    def __init__(self, backend: Backend, samples: Samples) -> None:
        self._backend, self._samples = backend, samples
        lengths = None if samples.x.lengths is None else backend.zeros((len(samples),), "int")
        self.source = Source(
            self._place(samples.x), self._place(samples.y), backend.zeros((len(samples),), "int"), lengths
        )

    def _allocate(self, column: Column, rows: int) -> Array:
        return self._backend.zeros((rows, *column.sample_shape), "wide" if column.classes is None else "int")

    def _place(self, column: Column) -> Array:
        array, xp = column.array, library_of(column.array)
        if xp is np:
            placed = self._allocate(column, len(column))
            for rows in column.blocks():
                self._backend.upload(placed[rows], column.read(rows))
            return placed
        placed = array
        if column.lengths is not None or not array.flags.c_contiguous or array.dtype != self._allocate(column, 0).dtype:
            placed = self._allocate(column, len(column))
            self._backend.wait()
            for rows in column.blocks():
                placed[rows] = column.read(rows)
        # The user's arrays are written on another stream than ours.
        xp.cuda.runtime.deviceSynchronize()
        return placed

    def _send_order(self, rows: HostArray, order: HostArray) -> None:
        self._backend.upload(self.source.order, rows)
        if (lengths := self._samples.x.lengths) is not None:
            self._backend.upload(self.source.lengths, lengths[order])

    def epoch(self, order: HostArray) -> Iterator[int]:
        """Each number is how many more samples are ready. Launch their steps before asking for the next."""
        self._send_order(order, order)
        yield len(order)


class StreamedFeed(Feed):
    """The device holds two chunks of whole batches, already shuffled: one is filled while steps read the other."""

    def __init__(self, backend: Backend, samples: Samples, batch: int) -> None:
        batches = min(CHUNK_BYTES // (_sample_bytes(backend, samples) * batch), -(-len(samples) // batch))
        self._chunk = max(1, batches) * batch
        super().__init__(backend, samples)

    def _place(self, column: Column) -> Array:
        return self._allocate(column, 2 * self._chunk)

    def epoch(self, order: HostArray) -> Iterator[int]:
        self._send_order(np.arange(len(order)) % (2 * self._chunk), order)
        for index, start in enumerate(range(0, len(order), self._chunk)):
            rows = order[start : start + self._chunk]
            blocks = [to_host(column.read(rows)) for column in (self._samples.x, self._samples.y)]
            halves = [array[index % 2 * self._chunk :][: len(rows)] for array in (self.source.x, self.source.y)]
            self._send(index % 2, halves, blocks)
            yield len(rows)

    def _send(self, half: int, targets: list[Array], blocks: list[HostArray]) -> None:
        for target, block in zip(targets, blocks, strict=True):
            self._backend.upload(target, block)


class PinnedFeed(StreamedFeed):
    """Chunks go through pinned memory, on a stream of their own."""

    def __init__(self, backend: Backend, samples: Samples, batch: int) -> None:
        import cupy
        import cupyx

        from layerbench.impls.engine.gpu import GpuBackend

        assert isinstance(backend, GpuBackend)
        super().__init__(backend, samples, batch)
        self._runtime, self._steps, self._copies = (
            cupy.cuda.runtime,
            backend.stream,
            cupy.cuda.Stream(non_blocking=True),
        )
        self._copied, self._used = ([cupy.cuda.Event(disable_timing=True) for _ in range(2)] for _ in range(2))
        self._pinned = [
            [cupyx.empty_pinned((self._chunk, *one.shape[1:]), one.dtype) for one in (self.source.x, self.source.y)]
            for _ in range(2)
        ]

    def _send(self, half: int, targets: list[Array], blocks: list[HostArray]) -> None:
        # Every step that reads the other half has been launched by now.
        self._runtime.eventRecord(self._used[1 - half].ptr, self._steps)
        self._copied[half].synchronize()
        self._runtime.streamWaitEvent(self._copies.ptr, self._used[half].ptr)
        for target, pinned, block in zip(targets, self._pinned[half], blocks, strict=True):
            pinned[: len(block)] = block
            target.set(pinned[: len(block)], self._copies)
        self._runtime.eventRecord(self._copied[half].ptr, self._copies.ptr)
        self._runtime.streamWaitEvent(self._steps, self._copied[half].ptr)


def open_feed(backend: Backend, samples: Samples, batch: int) -> Feed:
    if _sample_bytes(backend, samples) * len(samples) <= room(backend):
        return Feed(backend, samples)
    return (StreamedFeed if isinstance(backend, CpuBackend) else PinnedFeed)(backend, samples, batch)
