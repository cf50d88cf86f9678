"""`layerbench.torch` against `torch.nn` as real programs call them, each part held to its target.

python benchmarks/checks/drop_in_programs.py                      every part, with the shapes of sweep=real_rnns
python benchmarks/checks/drop_in_programs.py SHAPES.csv           with those of a table, as for sweep=table
python benchmarks/checks/drop_in_programs.py --parts host first   some of the parts

Each part runs in a new process with an empty cache.
"""

import argparse
import copy
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerbench.harness.config.expand import expand
from layerbench.impls.verify.check import BOUNDS
from layerbench.reports import words
from layerbench.torch import accelerate

DEVICE, ROUNDS, ROUND_S = "cuda", 5, 0.03
KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
HOST_SHAPE, FIRST_SHAPE, COMPILED_SHAPE = (4, 16, 64), (1666, 64, 1024), (32, 200, 128)
VARYING_STEPS, VARYING_LENGTHS, VARYING_BATCHES, VARYING_SIZES = 300, (20, 200), (24, 300), (48, 256)
COMPILE_OPTIONS = {"default": {}, "dynamic": {"dynamic": True}, "reduce-overhead": {"mode": "reduce-overhead"}}
Step = Callable[[], Sequence[Tensor]]


class Figure(NamedTuple):
    """A measured value, and the least or the most that it may be."""

    name: str
    value: float
    least: float | None = None
    most: float | None = None

    def holds(self) -> bool:
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)

    def __str__(self) -> str:
        target = f"at least {self.least:g}" if self.most is None else f"at most {self.most:g}"
        return f"{'ok  ' if self.holds() else 'MISS'} {self.name}: {self.value:.3g} ({target})"


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(*steps: Step) -> list[float]:
    """The seconds of each step, from interleaved rounds."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, found in zip(steps, times, strict=True):
            seconds(step)
            end = time.perf_counter() + ROUND_S
            found.append(seconds(step))
            while time.perf_counter() < end:
                found.append(seconds(step))
    return list(map(statistics.median, times))


def stepper(model: nn.Module, x: Tensor, training: bool, dtype: str = "tf32") -> Step:
    """A step gives the output, and in training the parameters' gradients. fp16 is by autocast."""
    parameters = list(model.parameters())

    def step() -> Sequence[Tensor]:
        with torch.set_grad_enabled(training), torch.autocast(DEVICE, torch.float16, enabled=dtype == "fp16"):
            y = model(x)[0]
        return [y.detach(), *torch.autograd.grad(y, parameters, y.detach() / 64)] if training else [y]

    return step


def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's, relative to its norm. NaN if any is."""
    pairs = zip(got, expected, strict=True)
    return float(torch.stack([(one.double() - other).norm() / other.double().norm() for one, other in pairs]).max())


def pair(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Ours and PyTorch's, with the same weights."""
    return accelerate(copy.deepcopy(module).to(DEVICE)), module.to(DEVICE)


def on_our_kernels(name: str, module: nn.Module) -> Figure:
    return Figure(f"{name} ran on {module.last_choice}", len(module.last_choice.paths), least=1)


def shapes(table: Path | None) -> Iterator[Figure]:
    """Eager speed with no initial state, in tf32 and fp16, each checked against `torch.nn` in fp64."""
    speedups, sweep = [], ["sweep=table", f"sweep.path={table}"] if table else ["sweep=real_rnns"]
    cases = expand([*sweep, "dtype=tf32", "device=gpu", "workload.states=false"]).cases
    for problem, shape in {case.problem(): words.sizes(case) for case in cases}.items():
        (layer,), (steps, batch, inputs) = problem.network.layers, problem.network.input_shape
        x, training = torch.randn(batch, steps, inputs), problem.training
        sizes = inputs, layer.hidden_size, layer.num_layers
        module = KINDS[layer.cell](*sizes, batch_first=True, bidirectional=layer.bidirectional)
        expected = stepper(copy.deepcopy(module).to(DEVICE, torch.float64), x.to(DEVICE, torch.float64), training)()
        for dtype in ("tf32", "fp16"):
            modules = pair(module.train(training))
            ours, theirs = (stepper(one, x.to(DEVICE), training, dtype) for one in modules)
            name, first = f"{shape} {dtype}", seconds(ours)
            yield Figure(f"{name}, error", error(ours(), expected), most=BOUNDS[dtype])
            ours_s, theirs_s = medians(ours, theirs)
            speedups.append(theirs_s / ours_s)
            details = f"{1e3 * ours_s:.3f} ms on {modules[0].last_choice}, first call {first:.1f} s"
            yield Figure(f"{name}, speedup ({details})", speedups[-1], least=1.2)
    yield Figure("speedup, geometric mean", statistics.geometric_mean(speedups), least=8)


def host() -> Iterator[Figure]:
    """Forward + backward of a tiny LSTM, beside an autograd.Function that only doubles its input."""

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x * 2)

    x = torch.randn(HOST_SHAPE, device=DEVICE, requires_grad=True)
    module, _ = pair(nn.LSTM(HOST_SHAPE[2], HOST_SHAPE[2]))
    sources = [x, *module.parameters()]
    ours, empty = medians(
        lambda: torch.autograd.grad(module(x)[0], sources, x), lambda: torch.autograd.grad(Double.apply(x), x, x)
    )
    yield on_our_kernels("host", module)
    yield Figure(f"host, times an empty function of {1e3 * empty:.3f} ms", ours / empty, most=2.5)


def first() -> Iterator[Figure]:
    """The first call of one large layer."""
    module, _ = pair(nn.LSTM(FIRST_SHAPE[2], FIRST_SHAPE[2]))
    step = stepper(module, torch.randn(FIRST_SHAPE, device=DEVICE), True, "fp16")
    yield Figure("first call, seconds", seconds(step), most=8)
    yield on_our_kernels("first", module)


def varying() -> Iterator[Figure]:
    """Training steps that each have another length and batch size, and then the same again."""
    draw, modules = random.Random(0).randint, pair(nn.LSTM(*VARYING_SIZES))
    sizes = [(draw(*VARYING_LENGTHS), draw(*VARYING_BATCHES), VARYING_SIZES[0]) for _ in range(VARYING_STEPS)]

    def epoch(module: nn.Module) -> None:
        for size in sizes:
            module(torch.zeros(size, device=DEVICE))[0].sum().backward()

    theirs, ours = ([seconds(partial(epoch, module)) for _ in range(2)] for module in modules[::-1])
    yield on_our_kernels("varying", modules[0])
    yield Figure("varying, seconds more than torch.nn in the first pass", ours[0] - theirs[0], most=10)
    yield Figure("varying, speedup in the second pass", theirs[1] / ours[1], least=2.5)


class Tagger(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(size), nn.Linear(2 * size, size)
        self.rnn = nn.LSTM(size, size, 2, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.head(self.rnn(self.norm(x))[0]).tanh(),)


def compiled() -> Iterator[Figure]:
    """A BiLSTM model under `torch.compile(fullgraph=True)`, against the same model run eagerly on our kernels."""
    x = torch.randn(COMPILED_SHAPE, device=DEVICE)
    for name, options in COMPILE_OPTIONS.items():
        torch.compiler.reset()
        model, twin = (accelerate(one) for one in pair(Tagger(COMPILED_SHAPE[2])))
        step, eager = stepper(torch.compile(model, fullgraph=True, **options), x, True), stepper(twin, x, True)
        # CUDA graphs warm up in the first call, record in the second and replay in the third.
        for _ in range(3):
            worst = error(step(), eager())
        yield on_our_kernels(f"compile {name}", model.rnn)
        yield Figure(f"compile {name}, error", worst, most=BOUNDS["tf32"])
        compiled_s, eager_s = medians(step, eager)
        yield Figure(f"compile {name}, speedup over our eager's {1e3 * eager_s:.3f} ms", eager_s / compiled_s, least=1)


PARTS = {"shapes": shapes, "host": host, "first": first, "varying": varying, "compile": compiled}


def run_part(name: str, table: Path | None) -> bool:
    """Print its figures. True if all of them hold."""
    torch.manual_seed(0)
    holds = True
    for figure in shapes(table) if name == "shapes" else PARTS[name]():
        print(figure, flush=True)
        holds &= figure.holds()
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, nargs="?", metavar="SHAPES.csv")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--here", action="store_true", help="run in this process, with the cache as it is")
    options = parser.parse_args()
    if options.table and not options.table.is_file():
        parser.error(f"{options.table} is not a file.")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Run layerbench doctor.")
    if options.here:
        return sum(not run_part(name, options.table) for name in options.parts) > 0
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    missed = []
    for name in options.parts:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, *filter(None, [options.table]), "--here", "--parts", name]
            if subprocess.run(command, env=os.environ | {"LAYERBENCH_CACHE": cache}, check=False).returncode:
                missed.append(name)
    print(f"These parts missed a target or failed: {', '.join(missed)}." if missed else "Every target holds.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
