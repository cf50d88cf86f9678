"""Problems and checks that the GPU tests of both persistent RNN kernels use."""

from layerbench.impls.base import Problem
from layerbench.impls.layers import Network
from layerbench.impls.verify.testdata import draw


def problem_of(layer, steps, batch, dtype, inputs=24):
    lengths = tuple(steps - row * 3 % steps for row in range(batch)) if layer.states else None
    return Problem(Network((steps, batch, inputs), (layer,), lengths), dtype, "forward_backward", "gpu")


def repeats_bit_for_bit(prepared, problem, count):
    prepared.load(*draw(problem))
    seen = set()
    for _ in range(count):
        prepared.step()
        seen.add(hash(b"".join(values.tobytes() for values in prepared.results().values())))
    return len(seen) == 1
