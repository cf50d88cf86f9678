"""Branches in a CUDA graph that is being captured from one stream.

A capture makes each new node depend on the nodes at its frontier, which is normally the node before. Moving the
frontier gives the graph parallel branches with no second stream and no event, whoever began the capture.

The calls go through ctypes, because their signatures in cuda-bindings differ between CUDA 12 and 13.
"""

from collections.abc import Iterable
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p

from layerbench.impls.runtime import driver

SET_DEPENDENCIES = 1


def frontier(stream: int) -> list[int]:
    """The nodes that the next one would depend on."""
    nodes, count = POINTER(c_void_p)(), c_size_t()
    arguments = (c_void_p(stream), byref(c_int()), None, None, byref(nodes), byref(count))
    driver.check(driver.library().cuStreamGetCaptureInfo_v2(*arguments), "cuStreamGetCaptureInfo")
    return list(nodes[: count.value])


def move_frontier(stream: int, nodes: Iterable[int]) -> None:
    distinct = dict.fromkeys(nodes)
    arguments = (c_void_p(stream), (c_void_p * len(distinct))(*distinct), c_size_t(len(distinct)), SET_DEPENDENCIES)
    driver.check(driver.library().cuStreamUpdateCaptureDependencies(*arguments), "cuStreamUpdateCaptureDependencies")
