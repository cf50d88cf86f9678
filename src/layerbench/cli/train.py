"""`layerbench train`."""

import argparse
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from layerbench.cli import INTERRUPTED
from layerbench.cli.train_config import read_config, train_help
from layerbench.harness.errors import UsageError
from layerbench.harness.folders import new_folder
from layerbench.impls.engine.optimizers import OPTIMIZERS, Optimizer
from layerbench.impls.files import write_atomically
from layerbench.models.history import describe
from layerbench.models.model import Model
from layerbench.models.runtime import Runtime
from layerbench.models.tasks import Task

MODEL, METRICS, CURVE = "model.safetensors", "metrics.json", "loss.png"
WRITTEN = (MODEL, METRICS, CURVE, "forecast.csv", "forecast.png")


def _optimizer(config: dict[str, Any]) -> Optimizer:
    options = {key: config[key] for key in ("learning_rate", "decay", "clip_norm") if config[key] is not None}
    if config["momentum"]:
        if config["optimizer"] != "sgd":
            raise UsageError(f"{config['optimizer']} has no momentum. Add optimizer=sgd, or leave momentum out.")
        options["momentum"] = config["momentum"]
    return OPTIMIZERS[config["optimizer"]](**options)


def _claim_folder(out: str | None, task: str) -> Path:
    """Made, and found writable, before any training."""
    if out:
        folder = Path(out).expanduser()
        if taken := next((name for name in WRITTEN if (folder / name).exists()), None):
            raise UsageError(f"{folder} already has a {taken}. Name another out, or move it away.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return new_folder(f"train_{task}")


def _train(name: str, config: dict[str, Any]) -> int:
    optimizer = _optimizer(config)
    # Its errors come before any download.
    Runtime(config["impl"], config["dtype"])
    task: Task = getattr(import_module(f"layerbench.models.tasks.{name}"), name.title())(
        config["seed"], **config["task"]
    )
    settings = {key: config[key] for key in ("dtype", "impl", "seed")}
    model = Model(
        task.layers, loss=task.loss, optimizer=optimizer, time_major=False, input_shape=task.x.shape[1:], **settings
    )
    folder = _claim_folder(config["out"], name)
    print(f"Training {name} on {model.impl} in {model.dtype}, with {len(task.x):,} samples", flush=True)
    began = time.perf_counter()
    try:
        history = model.fit(
            task.x, task.y, **{key: config[key] for key in ("epochs", "batch_size", "validation_split")}
        )
    except KeyboardInterrupt:
        model.save(folder / MODEL)
        print(f"Interrupted. The weights so far are in {folder / MODEL}", file=sys.stderr)
        return INTERRUPTED
    seconds = time.perf_counter() - began
    model.save(folder / MODEL)
    figures = task.test(model, folder)
    used = config | {"impl": model.impl, "learning_rate": optimizer.learning_rate}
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
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
            return _train(*read_config(options.overrides))
    except FloatingPointError as error:
        print(error, file=sys.stderr)
        return 1
    except ValueError as error:
        raise UsageError(str(error)) from None
    except MemoryError:
        raise UsageError("There is not enough memory. Use a smaller batch_size or network.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {error.filename or 'disk'}: {error.strerror}. Name another out.") from None
