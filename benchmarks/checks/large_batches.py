"""Verify and time a sweep's large RNNs on a Hopper GPU, with and without the large-batch kernel, from CUDA graphs."""

import argparse
import statistics
from functools import partial

import cupy

from layerbench.harness.config.expand import expand
from layerbench.impls.base import Problem
from layerbench.impls.cuda.rnn.large_batch.tiling import shortlist
from layerbench.impls.cuda.rnn.large_batch.tuning import time_against_other
from layerbench.impls.cuda.rnn.op import recurrences
from layerbench.impls.cuda.rnn.padded import aligned
from layerbench.impls.cuda.rnn.persistent import make_rnn_op
from layerbench.impls.cuda.rnn.tuning import device_limits
from layerbench.impls.engine.engine import Engine
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import RNN
from layerbench.impls.tuning.ranking import rank
from layerbench.impls.tuning.timer import Sampling
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data

LEAST_BATCH = 100


def print_tilings(problem: Problem, count: int) -> None:
    (layer,) = problem.network.layers
    assert isinstance(layer, RNN)
    setting = aligned(Setting(GpuBackend(problem.dtype, 0), layer, problem.network.input_shape, problem.training))
    works, limits = recurrences(setting), device_limits()
    for work, inputs in [(works[0], setting.input_shape[2]), *((work, 0) for work in works)]:
        geometries = {one.tiling: one for one in shortlist(work, inputs, limits, count)}
        print("  backward" if work.backward else "  forward from the input" if inputs else "  forward")
        for tiling, seconds in time_against_other(work, inputs, limits, list(geometries.values())).items():
            name = f"{tiling}, estimated at {geometries[tiling].cycles():.0f} cycles" if tiling else "otherwise"
            print(f"    {1e6 * seconds:6.2f} µs a step: {name}")


def speedup(problem: Problem) -> float:
    test_data = make_test_data(problem, xp=cupy)
    engines = {on: Engine(problem, partial(make_rnn_op, large_batch=on), graph=True) for on in (False, True)}
    errors = {}
    for on, engine in engines.items():
        result = verify(engine, problem, test_data)
        if result.failure:
            raise SystemExit(f"Wrong: {result.failure}. {' '.join(engine.notes())}")
        errors[on] = result.error
    seconds = rank(engines, engines.__getitem__, Sampling("latency", 0.2)).seconds
    for on, name in ((False, "without"), (True, "with")):
        print(f"  {name:7} {1e3 * seconds[on]:.3f} ms, error {errors[on]:.1e}. {' '.join(engines[on].notes())}")
    return seconds[False] / seconds[True]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["sweep=real_rnns"], metavar="KEY=VALUE")
    parser.add_argument("--tilings", type=int, default=0, help="also print the times of this many for each pass")
    arguments = parser.parse_args()
    speedups = []
    for case in expand([*arguments.overrides, "impl=cuda", "device=gpu"], multirun=True).cases:
        problem = case.problem()
        steps, batch, _ = problem.network.input_shape
        if steps > 1 and batch >= LEAST_BATCH:
            print(problem.dtype, problem.mode, problem.network.input_shape, *problem.network.layers, flush=True)
            speedups.append(speedup(problem))
            if arguments.tilings:
                print_tilings(problem, arguments.tilings)
    if not speedups:
        raise SystemExit(f"No case has several steps and a batch of {LEAST_BATCH} or more.")
    mean = statistics.geometric_mean(speedups)
    print(f"Speedup on {len(speedups)} cases: {mean:.2f}× by geometric mean, and at least {min(speedups):.2f}×.")


if __name__ == "__main__":
    main()
