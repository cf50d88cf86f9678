"""The speed of `layerbench.jax` and `layerbench.keras` on a GPU, against their targets. It exits with 1 on a miss.

python benchmarks/checks/jax_keras.py                       all of it, each part in a process of its own
python benchmarks/checks/jax_keras.py --part keras_torch    one part
python benchmarks/checks/jax_keras.py --tiny                a trial at tiny sizes, which needs no GPU and has no target

JAX: forward + backward on the shapes of `sweep=real_rnns` that have more than one step, against the faster of
`lax.scan` with unroll 1 and 8. Each is verified against the float64 reference. Keras: `train_on_batch` against the
stock model, whose loss and update ours must match. A row that fell back keeps its time, and says so.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from threading import Barrier, BrokenBarrierError
from typing import Any

import numpy as np

from layerbench.harness.config.expand import expand
from layerbench.harness.device.frameworks import worker_environment
from layerbench.harness.device.nvml import gpu_id, gpu_name
from layerbench.impls.base import Arrays, Device, Prepared, Problem
from layerbench.impls.tuning.device_lock import alone, sharing
from layerbench.impls.tuning.timer import Sampling, sample
from layerbench.impls.verify.check import BOUNDS, Tolerance, compare_tensor, verify
from layerbench.impls.verify.testdata import make_test_data

PARTS = ("jax", "keras_jax", "keras_torch")
JAX_TARGET, KERAS_TARGET = 4.0, 3.0
"""Of the geometric mean in each type, and of each of `KERAS_TARGETED`."""
KERAS_TARGETED = ("GRU", "masked LSTM")
KERAS_SHAPE, TINY_SHAPE = (256, 16, 256), (3, 2, 8)
"""Steps, batch size, and the size of both the input and the state."""
OURS, ROUNDS, SAMPLING = "ours", 3, Sampling(budget_s=0.1)


@dataclass
class Row:
    """`ms` is empty if there is a `failure`. `fallbacks` are the reasons why our kernels did not run some layer."""

    name: str
    group: str
    ms: dict[str, float]
    fallbacks: set[str]
    failure: str | None = None

    @property
    def speedup(self) -> float:
        return min(ms for name, ms in self.ms.items() if name != OURS) / self.ms[OURS]

    def __str__(self) -> str:
        times = "".join(f"  {name} {ms:8.3f} ms" for name, ms in self.ms.items())
        result = f"  WRONG: {self.failure}" if self.failure else f"{times}  {self.speedup:5.2f}×"
        return f"{self.name:38}{self.group:12}{result}" + "".join(f"  Fell back: {one}" for one in self.fallbacks)


@contextmanager
def phase(barrier: Barrier | None = None) -> Iterator[None]:
    """Work on the GPU. It ends when the other jobs' has, so that none waits to time while another compiles."""
    try:
        with sharing(gpu_id()):
            yield
    except BaseException:
        if barrier:
            barrier.abort()
        raise
    if barrier:
        # The job that broke it reports why.
        with suppress(BrokenBarrierError):
            barrier.wait()


def timed(rivals: Mapping[str, Prepared]) -> dict[str, float]:
    """Median milliseconds, from interleaved rounds."""
    with alone():
        rounds = [{name: sample(one, SAMPLING) for name, one in rivals.items()} for _ in range(ROUNDS)]
    return {name: 1e3 * statistics.median(statistics.median(one[name]) for one in rounds) for name in rivals}


def problems(device: Device, tiny: bool) -> list[Problem]:
    found = []
    for case in expand(["sweep=real_rnns", "device=gpu"]).cases:
        problem = replace(case.work().problem, mode="forward_backward", device=device)
        network, (layer,) = problem.network, problem.network.layers
        if network.input_shape[0] == 1:
            continue
        if tiny:
            small = replace(layer, hidden_size=TINY_SHAPE[2], num_layers=min(layer.num_layers, 2))
            network = replace(network, input_shape=TINY_SHAPE, layers=(small,))
        found.append(replace(problem, network=network, dtype="fp32" if tiny else problem.dtype))
    return list(dict.fromkeys(found))


def measure_jax(barrier: Barrier, problem: Problem) -> Row:
    from jax_drop_in import DropIn

    from layerbench.impls.jax import Jax
    from layerbench.models.dropins.jax.choice import LOG

    (layer,), (steps, batch, inputs) = problem.network.layers, problem.network.input_shape
    name = (
        f"{'bi' * layer.bidirectional}{layer.cell} ×{layer.num_layers} T{steps} B{batch} I{inputs} H{layer.hidden_size}"
    )
    xp = import_module("cupy" if problem.device == "gpu" else "numpy")

    def failure() -> str | None:
        failures = {name: verify(prepared, problem, data).failure for name, prepared in rivals.items()}
        return next((f"{name}: {why}" for name, why in failures.items() if why), None)

    # XLA times its candidates for each product as it compiles, so no other job may use the GPU meanwhile.
    with phase(barrier), alone():
        rivals = {f"unroll {unroll}": Jax(unroll).prepare(problem) for unroll in (1, 8)}
    with phase(barrier):
        LOG.clear()
        rivals[OURS] = DropIn(problem)
        row = Row(name, problem.dtype, {}, {reason for _, reason in LOG if reason})
        data = make_test_data(problem, 0, xp)
        if problem.device == "gpu":
            xp.get_default_memory_pool().free_all_blocks()
        why = failure()
    with phase(barrier):
        ms = {} if why else timed(rivals)
    with phase():
        why = why or failure()
    return replace(row, failure=why) if why else replace(row, ms=ms)


class Training(Prepared):
    """`train_on_batch`, which returns the loss as a number and so waits for the GPU."""

    def __init__(self, model: Any, x: Any, y: Any) -> None:
        self._model, self._batch, self._loss = model, (x, y), 0.0
        self._start: list[Any] = []
        model.compile("sgd", "mse")

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        self._start = list(weights.values())
        self._model.set_weights(self._start)

    def step(self) -> None:
        self._loss = float(self._model.train_on_batch(*self._batch))

    def wait(self) -> None:
        pass

    def results(self) -> Arrays:
        changes = [after - before for after, before in zip(self._model.get_weights(), self._start, strict=True)]
        return {"the loss": np.array(self._loss), **{f"the change in weight {i}": one for i, one in enumerate(changes)}}


def measure_keras(name: str, make_layers: Callable[[], list[Any]], shape: tuple[int, int, int]) -> Row:
    import keras

    from layerbench.keras import accelerate
    from layerbench.models.dropins.keras.models import choices

    (steps, batch, size), random = shape, np.random.default_rng(0)
    x = random.normal(size=(batch, steps, size)).astype(np.float32)
    if name.startswith("masked"):
        x *= (np.arange(steps) >= random.integers(steps // 2 + 1, size=(batch, 1)))[..., None]
    given = [keras.ops.convert_to_tensor(one) for one in (x, np.ones((batch, 1), np.float32))]
    stock, ours = (keras.Sequential([keras.Input((steps, size)), *make_layers(), keras.layers.Dense(1)]) for _ in "ab")
    weights = {str(index): one for index, one in enumerate(stock.get_weights())}
    rivals, results = {"stock": Training(stock, *given), OURS: Training(accelerate(ours), *given)}, []
    for rival in rivals.values():
        rival.load(weights, {})
        rival.step()
        results.append(rival.results())
    row = Row(f"{name} T{steps} B{batch} H{size}", f"keras_{keras.backend.backend()}", {}, set())
    row.fallbacks = {reason for _, reason in choices(ours) if reason}
    for what, expected in results[0].items():
        # Each of the two may be a bound away from the exact result.
        if why := compare_tensor(what, results[1][what], expected, 2 * BOUNDS["tf32"], None, Tolerance()).failure:
            return replace(row, failure=why)
    return replace(row, ms=timed(rivals))


def rows_of(part: str, device: Device, tiny: bool, jobs: int) -> Iterator[Row]:
    if part == "jax":
        # Spawned, since JAX cannot be forked.
        context, left = multiprocessing.get_context("spawn"), problems(device, tiny)
        with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
            for wave in (left[start : start + jobs] for start in range(0, len(left), jobs)):
                yield from pool.map(partial(measure_jax, manager.Barrier(len(wave))), wave)
        return
    from keras import layers

    shape = TINY_SHAPE if tiny else KERAS_SHAPE
    with phase():
        yield measure_keras("LSTM", lambda: [layers.LSTM(shape[2])], shape)
        yield measure_keras("GRU", lambda: [layers.GRU(shape[2])], shape)
        yield measure_keras("masked LSTM", lambda: [layers.Masking(), layers.LSTM(shape[2])], shape)


def verdicts(part: str, rows: list[Row]) -> Iterator[tuple[str, float, float]]:
    """Each figure that has a target: its name, its value and the target."""
    if part != "jax":
        yield from ((row.name, row.speedup, KERAS_TARGET) for row in rows if row.name.startswith(KERAS_TARGETED))
        return
    for dtype in dict.fromkeys(row.group for row in rows):
        speedups = [row.speedup for row in rows if row.group == dtype]
        yield f"geometric mean of {len(speedups)} shapes in {dtype}", statistics.geometric_mean(speedups), JAX_TARGET


def run_part(part: str, device: Device, tiny: bool, jobs: int) -> bool:
    os.environ.update(worker_environment(part, device))
    rows = []
    for row in rows_of(part, device, tiny, jobs):
        print(row, flush=True)
        rows.append(row)
    if any(row.failure for row in rows):
        return False
    figures = list(verdicts(part, rows))
    for name, value, target in figures:
        verdict = "no target at this size" if tiny else f"{'meets' if value >= target else 'MISSES'} {target:g}×"
        print(f"{part}, {name}: {value:.2f}×, {verdict}", flush=True)
    return tiny or all(value >= target for _, value, target in figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument(
        "--jobs", type=int, default=1, help="JAX shapes at once. They pause while any tunes or is timed"
    )
    options, gpu = parser.parse_args(), gpu_name()
    if not gpu and not options.tiny:
        parser.error("This check needs an NVIDIA GPU. Without one, try --tiny.")
    if options.part:
        return 0 if run_part(options.part, "gpu" if gpu else "cpu", options.tiny, options.jobs) else 1
    print(f"{gpu or 'CPU'}. Median latency.", flush=True)
    commands = [[sys.executable, __file__, *sys.argv[1:], f"--part={part}"] for part in PARTS]
    return int(any([subprocess.run(command, check=False).returncode for command in commands]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
