"""`layerbench train`."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from layerbench.cli import INTERRUPTED
from layerbench.cli.train_config import read_config, train_help
from layerbench.conf.train_schema import TrainSchema
from layerbench.harness.errors import UsageError
from layerbench.harness.scheduler.folders import own_folder
from layerbench.impls.dtypes import DType
from layerbench.impls.engine.optimizers import OPTIMIZERS, Optimizer
from layerbench.impls.files import expand_home, write_atomically
from layerbench.models.history import describe
from layerbench.models.model import Model
from layerbench.models.runtime import Runtime
from layerbench.models.tasks import TrainingTask

MODEL, METRICS, CURVE = "model.safetensors", "metrics.json", "loss.png"
WRITTEN = (MODEL, METRICS, CURVE, "forecast.csv", "forecast.png")


def _optimizer(config: TrainSchema) -> Optimizer:
    if config.momentum and config.optimizer != "sgd":
        raise UsageError(f"{config.optimizer} has no momentum. Add optimizer=sgd, or leave momentum out.")
    options: dict[str, Any] = {"decay": config.decay, "clip_norm": config.clip_norm}
    if config.learning_rate is not None:
        options["learning_rate"] = config.learning_rate
    if config.momentum:
        options["momentum"] = config.momentum
    return OPTIMIZERS[config.optimizer](**options)


def _load_task(name: str, config: TrainSchema) -> TrainingTask:
    """`task=mnist` is the class Mnist in models/tasks/mnist.py."""
    task_class = getattr(import_module(f"layerbench.models.tasks.{name}"), name.title())
    return cast(TrainingTask, task_class(config.seed, **config.task))


def _train(name: str, config: TrainSchema) -> int:
    optimizer, dtype = _optimizer(config), cast(DType, config.dtype)
    # An implementation or type that this machine lacks is refused before any download.
    Runtime(config.impl, dtype)
    task = _load_task(name, config)
    model = Model(
        task.layers,
        loss=task.loss,
        optimizer=optimizer,
        time_major=False,
        input_shape=task.x.shape[1:],
        dtype=dtype,
        impl=config.impl,
        seed=config.seed,
    )
    config = replace(config, learning_rate=optimizer.learning_rate)
    # The folder is made, found writable and locked before any training.
    with own_folder(expand_home(config.out) if config.out else None, f"train_{name}") as folder:
        if taken := next((one for one in WRITTEN if (folder / one).exists()), None):
            raise UsageError(f"{folder} already has a {taken}. Name another out, or move it away.")
        return _fit_and_write(name, config, task, model, folder)


def _fit_and_write(name: str, config: TrainSchema, task: TrainingTask, model: Model, folder: Path) -> int:
    try:
        print(f"Training {name} on {model.impl} in {model.dtype}, with {len(task.x):,} samples", flush=True)
        began = time.perf_counter()
        history = model.fit(
            task.x, task.y, epochs=config.epochs, batch_size=config.batch_size, validation_split=config.validation_split
        )
        seconds = time.perf_counter() - began
        model.save(folder / MODEL)
    except KeyboardInterrupt:
        model.save(folder / MODEL)
        print(f"Interrupted. The weights so far are in {folder / MODEL}", file=sys.stderr)
        return INTERRUPTED
    figures = task.test(model, folder)
    used = asdict(replace(config, impl=model.impl))
    metrics = {"task": name, **figures, "seconds": seconds, "history": history, "notes": model.notes, "config": used}
    write_atomically(folder / METRICS, f"{json.dumps(metrics, indent=2)}\n".encode())
    history.plot(folder / CURVE)
    print(describe(figures))
    print(f"Wrote {', '.join(one for one in WRITTEN if (folder / one).exists())} to {folder}")
    return 0


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="layerbench train", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-h", "--help", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        print(train_help())
        return 0
    try:
        return _train(*read_config(options.overrides))
    except FloatingPointError as error:
        print(error, file=sys.stderr)
        return 1
    except ValueError as error:
        raise UsageError(str(error)) from None
    except MemoryError:
        raise UsageError("There is not enough memory. Use a smaller batch_size or network.") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write to {error.filename or 'disk'}: {error.strerror}. Name another out.") from None
