"""Hold `layerbench.race` to what it promises, on a ResNet-18, a Transformer encoder layer and a BiLSTM, in both modes.

Every variant must be `ok`, or be refused with a reason, which is printed to be read. `best` must match the model. The
times of `eager` and of the winner must be within 10% or 20 µs of a plain synchronised loop in this process. Then a
Triton kernel races PyTorch's op, and a Flax model races. The exit code is 1 if anything fails.

It runs on a GPU if there is one. Otherwise it takes small sizes and leaves Triton out. Times need an idle machine,
but copies of this script with different `--only` and `--modes` may share a GPU, since they take turns to time.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from layerbench.harness.device.nvml import gpu_id
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.worker.descendants import await_idle_descendants
from layerbench.impls.tuning.device_lock import alone, sharing

with untimed_work(["gpu"]):
    import torch
    from torch import Tensor, nn

    from layerbench import race

    GPU = torch.cuda.is_available()

SHARE, LEAST_MS = 0.1, 0.02
ROUNDS, ROUND_S, WARM_UP = 7, 0.3, 5
MATCH = 1e-3
"""The relative error of `best` against the model, both in fp32."""
Verdicts = Iterator[tuple[bool, str]]


class Block(nn.Module):
    def __init__(self, given: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(nn.Conv2d(given, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)),
        )
        projection = nn.Conv2d(given, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.skip = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.path(x)
        y += self.skip(x)
        return y.relu_()


def resnet18() -> tuple[nn.Module, Tensor]:
    """torchvision's where that is installed, and otherwise the same layers."""
    x = torch.randn((32, 3, 224, 224) if GPU else (2, 3, 64, 64))
    if find_spec("torchvision"):
        return __import__("torchvision").models.resnet18(), x
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for given, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [Block(given, width, width // given), Block(width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)), x


def transformer() -> tuple[nn.Module, Tensor]:
    """Without dropout, so that `best` can be compared in training mode too."""
    batch, steps, width = (32, 128, 512) if GPU else (4, 32, 64)
    return nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True), torch.randn(batch, steps, width)


class Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rnn, self.norm = nn.LSTM(width, width // 2, 2, batch_first=True, bidirectional=True), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.rnn(x)[0] + x)


def bilstm() -> tuple[nn.Module, Tensor]:
    batch, steps, width = (16, 100, 256) if GPU else (4, 20, 32)
    return Tagger(width), torch.randn(batch, steps, width)


def loop_ms(step: Callable[[], object], waits_itself: bool = False) -> list[float]:
    """The median of each round. A shared host's speed can change from one second to the next."""
    wait, medians = torch.cuda.synchronize if GPU and not waits_itself else lambda: None, list[float]()
    # Compilers work in the first steps.
    for _ in range(WARM_UP):
        step()
    await_idle_descendants()
    with alone():
        for _ in range(ROUNDS):
            times, spent = list[float](), 0.0
            while len(times) < WARM_UP or spent < ROUND_S:
                start = time.perf_counter()
                step()
                wait()
                times.append(time.perf_counter() - start)
                spent += times[-1]
            medians.append(1e3 * statistics.median(times))
    return medians


def rows(result: Any, must_run: set[str]) -> Verdicts:
    """The labels in `must_run` cannot be refused."""
    print(result)
    for row in result.table.itertuples():
        label = f"{row.impl} {row.variant}".strip()
        refused = row.status == "unsupported" and bool(row.reason) and label not in must_run
        yield row.status == "ok" or refused, f"{label} is {row.status}. {row.reason}"


def near(label: str, raced_ms: float, rounds_ms: list[float]) -> tuple[bool, str]:
    by_hand_ms = statistics.median(rounds_ms)
    close = abs(raced_ms - by_hand_ms) <= max(SHARE * by_hand_ms, LEAST_MS)
    loop = f"{by_hand_ms:.3f} ms in a loop, whose rounds took {min(rounds_ms):.3f} to {max(rounds_ms):.3f}"
    return close, f"{label} took {raced_ms:.3f} ms in the race, and {loop}."


def model_race(build: Callable[[], tuple[nn.Module, Tensor]], mode: str, **options: Any) -> Verdicts:
    with sharing(gpu_id()):
        torch.manual_seed(0)
        model, x = (one.to("cuda" if GPU else "cpu") for one in build())
    model.train(mode != "forward")
    result = race(model, x, mode=mode, **options)
    yield from rows(result, {"torch eager"})
    if result.winner:
        with sharing(gpu_id()):
            yield from by_hand(result, model, x, mode)


def by_hand(result: Any, model: nn.Module, x: Tensor, mode: str) -> Verdicts:
    # As race has them, where a row is fp32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    other = torch.randn_like(x)
    expected = copy.deepcopy(model)(other).detach()
    error = float((result.best(other).detach() - expected).norm() / expected.norm())
    yield error <= MATCH, f"best, {result.winner}, is {error:.1e} from the model on other inputs."

    def by_hand_ms(call: Callable[[Tensor], Tensor]) -> list[float]:
        if mode == "forward":
            with torch.inference_mode():
                return loop_ms(lambda: call(x))
        parameters, start = list(model.parameters()), torch.randn_like(expected)
        return loop_ms(lambda: torch.autograd.grad(call(x), parameters, start))

    times = result.table.dropna(subset="median_ms").set_index("variant").median_ms
    if "eager" in times:
        yield near("eager", times["eager"], by_hand_ms(model))
    if times.idxmin() != "eager":
        # The code, and not `best`, since gradients are taken of this model's own parameters.
        exec(result.code, names := {"model": model, "args": (x,), "kwargs": {}})
        yield near(times.idxmin(), times.min(), by_hand_ms(names["fast"]))


def triton_race(**options: Any) -> Verdicts:
    with sharing(gpu_id()):
        import triton
        import triton.language as tl

        x = torch.randn(4096, 1000, device="cuda")

    @triton.jit
    def kernel(x, y, width, block: tl.constexpr):
        at = tl.arange(0, block)
        row = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf"))
        powers = tl.exp(row - tl.max(row, 0))
        tl.store(y + tl.program_id(0) * width + at, powers / tl.sum(powers, 0), at < width)

    def mine(x: Tensor) -> Tensor:
        kernel[(len(x),)](x, y := torch.empty_like(x), x.shape[1], triton.next_power_of_2(x.shape[1]))
        return y

    rivals = {"torch": lambda x: x.softmax(1), "triton": mine}
    result = race(rivals, x, **options)
    yield from rows(result, set(rivals))
    with sharing(gpu_id()):
        for row in result.table.dropna(subset="median_ms").itertuples():
            yield near(row.impl, row.median_ms, loop_ms(lambda name=row.impl: rivals[name](x)))


def flax_race(**options: Any) -> Verdicts:
    # JAX would otherwise take most of the GPU's memory from the workers.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with sharing(gpu_id()):
        import jax
        import numpy as np
        from flax import linen

        batch, steps, width = (16, 100, 256) if GPU else (4, 20, 32)
        model = linen.Sequential([linen.RNN(linen.GRUCell(width)), linen.LayerNorm(), linen.Dense(10)])
        x = jax.random.normal(jax.random.key(0), (batch, steps, width))
        variables = jax.block_until_ready(model.init(jax.random.key(1), x))
    result = race(model, variables, x, **options)
    yield from rows(result, {"jax eager", "jax jit"})
    if not result.winner:
        return
    with sharing(gpu_id()):
        with jax.default_matmul_precision("highest"):
            expected = model.apply(variables, -x)
        error = np.linalg.norm(result.best(variables, -x) - expected) / np.linalg.norm(expected)
        yield error <= MATCH, f"best, {result.winner}, is {error:.1e} from the model on other inputs."
        by_hand_ms = loop_ms(lambda: jax.block_until_ready(result.best(variables, x)), waits_itself=True)
        yield near(result.winner, result.table.median_ms.min(), by_hand_ms)


def main() -> None:
    models, others = {one.__name__: one for one in (resnet18, transformer, bilstm)}, {"flax": flax_race}
    others = {"triton": triton_race, **others} if GPU else others
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*models, *others], default=[*models, *others])
    parser.add_argument("--modes", nargs="+", default=["forward", "forward_backward"])
    parser.add_argument("--variants", nargs="+", help="of the PyTorch models; by default all that apply")
    parser.add_argument("--processes", type=int, default=3)
    options = parser.parse_args()
    timing = {"processes": options.processes, "profile": "none"}
    races = {
        f"{name}, {mode}": model_race(build, mode, variants=options.variants, timing=timing)
        for name, build in models.items()
        for mode in options.modes
        if name in options.only
    }
    races |= {name: other(timing=timing) for name, other in others.items() if name in options.only}
    failures = []
    for title, verdicts in races.items():
        print(f"\n{title}", flush=True)
        for passed, text in verdicts:
            print(f"{'pass' if passed else 'FAIL'}  {text}", flush=True)
            failures += [] if passed else [f"{title}: {text}"]
    if failures:
        raise SystemExit("\n".join(["", "Failed:", *failures]))


if __name__ == "__main__":
    main()
