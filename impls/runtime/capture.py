"""Branches in a CUDA graph that is being captured from one stream, and the removal of a memset from a graph.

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


def _nodes(query: str, of: int) -> list[int]:
    function, count = getattr(driver.library(), query), c_size_t()
    driver.check(function(c_void_p(of), None, byref(count)), query)
    nodes = (c_void_p * count.value)()
    if count.value:
        driver.check(function(c_void_p(of), nodes, byref(count)), query)
    return list(nodes)


def zero_fills(graph: driver.Graph) -> dict[int, int]:
    """Each memset node that writes zeros, with the address that it starts at."""
    cuda = driver.bindings()
    nodes = map(cuda.CUgraphNode, _nodes("cuGraphGetNodes", graph.handle))
    kind = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET
    memsets = [node for node in nodes if driver.call("cuGraphNodeGetType", node) == kind]
    fills = {int(node): driver.call("cuGraphMemsetNodeGetParams", node) for node in memsets}
    return {node: int(fill.dst) for node, fill in fills.items() if fill.value == 0}


def bypass(graph: driver.Graph, node: int) -> None:
    """Take a memset out of a graph whose capture has ended. The nodes before it still come before those after it."""
    library = driver.library()
    for before in _nodes("cuGraphNodeGetDependencies", node):
        for after in _nodes("cuGraphNodeGetDependentNodes", node):
            edge = byref(c_void_p(before)), byref(c_void_p(after)), c_size_t(1)
            driver.check(library.cuGraphAddDependencies(c_void_p(graph.handle), *edge), "cuGraphAddDependencies")
    driver.check(library.cuGraphDestroyNode(c_void_p(node)), "cuGraphDestroyNode")
