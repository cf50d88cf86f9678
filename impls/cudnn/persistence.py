"""Whether cuDNN really runs a persistent kernel. It accepts some requests and then runs its standard algorithm."""

from dataclasses import replace

from layerbench.impls.cudnn.rnn import CudnnRnn
from layerbench.impls.engine.driver import Graph
from layerbench.impls.engine.op import Tensors

MIN_STEPS = 2


def _shortened(tensors: Tensors, steps: int) -> Tensors:
    cut = {name: value[:steps] for name in ("x", "y", "dy", "dx") if (value := getattr(tensors, name)) is not None}
    lengths = tensors.host_lengths and tuple(min(length, steps) for length in tensors.host_lengths)
    return replace(tensors, **cut, host_lengths=lengths)


def stepping_passes(op: CudnnRnn, tensors: Tensors) -> list[str]:
    """The passes whose launches grow with the sequence's length, counted in graphs that are never run."""
    steps = max(tensors.host_lengths or [len(tensors.x)])
    if steps < MIN_STEPS:
        return []
    both = tensors, _shortened(tensors, steps // 2)
    passes = {"forward": [list(op.forward(one)) for one in both]}
    if op.setting.training:
        passes["backward"] = [[op.backward_data(one)] for one in both]
    counts = {name: [Graph(op.backend.stream, calls).node_count() for calls in pair] for name, pair in passes.items()}
    return [name for name, (long, short) in counts.items() if long - short >= steps - steps // 2]
