"""The subjects in a user's file, such as bench.py or model.onnx.

They are built in a process of their own, which this module runs.
"""

import inspect
import json
import math
import os
import random
import runpy
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from layerbench.harness.decode import decode
from layerbench.harness.errors import UsageError, first_line, suggest
from layerbench.harness.subjects.describe import Description, describe
from layerbench.harness.subjects.model_files import MODEL_FILES

F = TypeVar("F", bound=Callable[..., Any])
MARK = "_layerbench_workload"
MAX_POINTS = 1000
PLAIN = (bool, int, float, str, type(None))
RESERVED = ("subject", "inputs", "mode", "dtype", "variants", "reference", "layer_names")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Declared:
    """The arguments of the decorator. `keys` has `mode` and `dtype`, where they were given."""

    axes: dict[str, list[Any]]
    keys: dict[str, list[Any]]
    variants: list[str] | None
    reference: Any


@dataclass(frozen=True)
class Built:
    """One point of a workload's axes. `keys` and `variants` are its decorator's."""

    function: str
    arguments: dict[str, Any]
    keys: dict[str, list[Any]]
    variants: list[str] | None
    description: Description


@dataclass(frozen=True)
class Unbuilt:
    """A point of a workload's axes whose subject could not be built, and why."""

    function: str
    arguments: dict[str, Any]
    reason: str


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range) else [values]


def workload(
    function: F | None = None,
    /,
    *,
    mode: Any = None,
    dtype: Any = None,
    variants: Any = None,
    reference: Any = None,
    **axes: Any,
) -> Any:
    """Mark a function that builds a subject, so that `layerbench run FILE` measures it.

        @layerbench.workload(batch=[1, 32])
        def enhancer(batch):
            return Enhancer().eval(), (torch.randn(batch, 100, 80),)

    The function returns the subject and a tuple of inputs, and may add a dict of keyword inputs. Each other keyword
    is an axis: the function is called for every combination of their values. `mode`, `dtype`, `variants` and
    `reference` are as for `race`.
    """
    keys = {key: listed(value) for key, value in (("mode", mode), ("dtype", dtype)) if value is not None}
    axes = {name: listed(values) for name, values in axes.items()}
    declared = Declared(axes, keys, None if variants is None else listed(variants), reference)

    def mark(function: F) -> F:
        setattr(function, MARK, declared)
        return function

    return mark(function) if function else mark


def _points(name: str, function: Any, pins: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    parameters = inspect.signature(function).parameters
    axes = getattr(function, MARK).axes
    axes = axes | {key: values for key, values in pins.items() if key in axes or key in parameters}
    required = [key for key, one in parameters.items() if one.default is one.empty and one.kind not in VARIADIC]
    if taken := [key for key in (*axes, *required) if key in RESERVED]:
        raise UsageError(f"{name} has an argument named {taken[0]}, which layerbench uses itself. Rename it.")
    if missing := [key for key in required if key not in axes]:
        raise UsageError(f"{name}'s argument {missing[0]} has no values. Add {missing[0]}=[...] to its decorator.")
    for key, values in axes.items():
        if key not in parameters and not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            raise UsageError(f"{name} has an axis {key}, but no argument of that name. Add it to the function.")
        if not values or not all(isinstance(value, PLAIN) for value in values):
            raise UsageError(
                f"{name}'s axis {key} must list numbers, text or booleans. Build all else in the function."
            )
    points = [
        dict(zip(axes, values, strict=True))
        for _, values in zip(range(MAX_POINTS + 1), product(*axes.values()), strict=False)
    ]
    if len(points) > MAX_POINTS:
        raise UsageError(
            f"{name} has over {MAX_POINTS:,} points, which is the limit. Pin an axis, as in workload.batch=8."
        )
    return points


def _build(name: str, function: Any, point: dict[str, Any], seed: int, path: Path) -> Built:
    random.seed(seed)
    for module, seeder in (("numpy.random", "seed"), ("torch", "manual_seed")):
        if module in sys.modules:
            getattr(sys.modules[module], seeder)(seed)
    made, declared = function(**point), getattr(function, MARK)
    if not isinstance(made, tuple) or len(made) not in (2, 3) or not isinstance(made[1], tuple | list):
        raise UsageError(f"{name} must return the subject and a tuple of its inputs, as in: return model, (x,)")
    subject, args, kwargs = made[0], made[1], made[2] if len(made) == 3 else {}
    found = describe(subject, args, kwargs, declared.reference, path, seed=seed)
    return Built(name, point, declared.keys, declared.variants, found)


def _build_model_file(file: str, pins: Mapping[str, list[Any]], seed: int, folder: Path) -> list[Built | Unbuilt]:
    # Keras imports TensorFlow, whose complaints about absent GPU libraries would come before the run's own output.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if math.prod(map(len, pins.values())) > MAX_POINTS:
        raise UsageError(f"The sweep has over {MAX_POINTS:,} points, which is the limit. Give fewer values.")
    points = (dict(zip(pins, values, strict=True)) for values in product(*pins.values()))
    found = (
        describe(file, (), {}, None, folder / f"{index}.pickle", point, seed) for index, point in enumerate(points)
    )
    return [Built(one.name, one.file_keys, {}, None, one) for one in found]


def _explained(file: str, error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    traceback.print_exc()
    return f"{file} raised {type(error).__name__}: {first_line(error)}. Its traceback is above."


def _build_here(
    file: str, only: str, pins: Mapping[str, list[Any]], seed: int, folder: Path, keep_going: bool
) -> list[Built | Unbuilt]:
    if Path(file).suffix in MODEL_FILES:
        return _build_model_file(file, pins, seed, folder)
    # Under a name that no worker can import, so that its functions, and the arrays that they use, travel by value.
    names = runpy.run_path(file, run_name="__layerbench__")
    found = {name: value for name, value in names.items() if inspect.isfunction(value) and hasattr(value, MARK)}
    if not found:
        raise UsageError(f"{file} has no workload. Put @layerbench.workload above a function that returns model, (x,).")
    if only and only not in found:
        raise UsageError(f"{file} has no workload {only}. {suggest(only, found)}")
    points = [(name, point) for name in ([only] if only else found) for point in _points(name, found[name], pins)]
    if unknown := sorted(pins.keys() - (known := {key for _, point in points for key in point})):
        advice = suggest(unknown[0], known) if known else "Leave it out."
        raise UsageError(f"No workload in {file} has an argument {unknown[0]}. {advice}")
    built: list[Built | Unbuilt] = []
    for index, (name, point) in enumerate(points):
        try:
            built.append(_build(name, found[name], point, seed, folder / f"{index}.pickle"))
        except Exception as error:
            if not keep_going:
                raise
            built.append(Unbuilt(name, point, _explained(f"{file}::{name}", error)))
    return built


def build_subjects(
    file: str, only: str, pins: Mapping[str, list[Any]], seed: int, folder: Path, unbuilt: list[Unbuilt] | None = None
) -> list[Built]:
    """Write a bundle to `folder` for each point of the file's workloads, or of the `only` one. Raises UsageError.

    If `unbuilt` is given, a point that cannot be built is added to it, and the others are still built.
    """
    answer = folder / "built.json"
    request = json.dumps([file, only, pins, seed, str(folder), unbuilt is not None, sys.path])
    command = [sys.executable, "-P", "-m", __name__, str(answer)]
    # What the file prints goes to stderr, which leaves stdout to the run's own results.
    code = subprocess.run(command, input=request.encode(), stdout=2, check=False).returncode
    if code or not answer.exists():
        raise UsageError(
            f"{file} ended the process that loaded it, with code {code}. Put its script under a main guard."
        )
    built = json.loads(answer.read_text())
    if isinstance(built, str):
        raise UsageError(built)
    if unbuilt is not None:
        unbuilt += [decode(Unbuilt, one) for one in built if "reason" in one]
    return [decode(Built, one) for one in built if "reason" not in one]


def _main(answer: Path) -> None:
    file, only, pins, seed, folder, keep_going, sys.path[:] = json.load(sys.stdin)
    sys.argv = [file]
    result: Sequence[Any] | str
    try:
        result = list(map(asdict, _build_here(file, only, pins, seed, Path(folder), keep_going)))
    except Exception as error:
        result = _explained(file, error)
    answer.write_text(json.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
