"""Reads runs from asv's result files, where tracking/records.py stores the records behind asv's figures."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layerbench.harness.compare.rounds import merge
from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import Record, Run

KEY = "layerbench"
ORDER = "layerbench_order"
ASV_FORMAT = 2
MAX_FILE_BYTES = 1 << 30
INDEXES = ("benchmarks.json", "machine.json")
DAMAGE = (OSError, KeyError, ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError)


class _PlainSuite(ValueError):
    """The file has the figures of ordinary asv benchmarks, and none of layerbench's."""


@dataclass(frozen=True)
class _ResultFile:
    """One commit on one machine in one environment. `order` is the commit's date in seconds, and what breaks a tie."""

    path: Path
    name: str
    environment: str
    order: list[float]
    run: Run


def _machine_folders(path: Path) -> list[Path]:
    for results in (path, path / "results"):
        if (results / "benchmarks.json").is_file() or any(results.glob("*/machine.json")):
            return sorted(folder for folder in results.iterdir() if folder.is_dir())
    return [path] if (path / "machine.json").is_file() else []


def is_asv_results(path: Path) -> bool:
    """Whether the path is meant as asv's results: `.asv`, its results folder, a machine's folder or one result file."""
    if path.is_file():
        return path.suffix == ".json"
    try:
        return not any(path.glob("records/*.json")) and bool(_machine_folders(path))
    except OSError:
        return False


def _skipped(what: object, error: Exception) -> str:
    cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return f"{what} was skipped: {cause}."


def _was_skipped(figures: list[float | None] | None) -> bool:
    """As a commit from before the workloads is. asv stores NaN for that, and null for a failure."""
    return bool(figures) and all(one is not None and math.isnan(one) for one in figures or ())


def _read_run(path: Path, data: dict[str, Any], commit: str) -> Run:
    run, is_ours = Run([]), False
    for benchmark, row in data["results"].items():
        columns = dict(zip(data["result_columns"], row, strict=False))
        if not benchmark.endswith(".track_time") or KEY not in data or len(columns["params"]) != 1:
            continue
        kept, is_ours = data[KEY].get(benchmark, {}), True
        (parameters,) = columns["params"]
        if not kept and not _was_skipped(columns.get("result")):
            run.skipped.append(
                f"{benchmark} in {path} was skipped: it has no records, as when its build or set-up fails."
            )
        for parameter in (parameter for parameter in parameters if parameter in kept):
            try:
                record = merge([Record.from_json(item) for item in kept[parameter]])
                # In an environment that asv built, layerbench runs from a wheel and does not know its commit.
                run.records.append(
                    replace(record, machine=replace(record.machine, commit=record.machine.commit or commit))
                )
            except DAMAGE as error:
                run.skipped.append(_skipped(f"{parameter} in {path}", error))
    if not is_ours:
        raise _PlainSuite("it has no records of layerbench's")
    return run


def _read_file(path: Path) -> _ResultFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES >> 30} GiB")
    data = json.loads(path.read_bytes())
    if not isinstance(data, dict) or "commit_hash" not in data:
        raise ValueError("it is not one of asv's result files")
    if data["version"] != ASV_FORMAT:
        raise ValueError(f"it has asv's format {data['version']}, and only {ASV_FORMAT} can be read")
    commit = str(data["commit_hash"])
    name = f"{commit[:8]} on {data['params']['machine']}"
    order = list(map(float, data.get(ORDER) or [data["date"] / 1000]))
    return _ResultFile(path, name, str(data["env_name"]), order, _read_run(path, data, commit))


def _result_paths(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return [
        file for folder in _machine_folders(path) for file in sorted(folder.glob("*.json")) if file.name not in INDEXES
    ]


def load_asv_results(path: Path) -> dict[str, Run]:
    """A run for each commit, machine and environment, oldest commit first.

    Files that could not be read are listed in the first run's `skipped`.
    """
    files, skipped, plain = [], [], 0
    for candidate in _result_paths(path):
        try:
            file = _read_file(candidate)
        except _PlainSuite:
            plain += 1
            continue
        except DAMAGE as error:
            skipped.append(_skipped(candidate, error))
            continue
        if file.run.records:
            files.append(file)
        else:
            skipped += file.run.skipped
    if plain and not (files or skipped):
        raise UsageError(
            f"{path} holds the results of a plain asv suite, and has no records of layerbench's. "
            "Draw them with `asv publish`, or run `layerbench init` to track workloads too."
        )
    if plain:
        skipped.append(f"{plain:,} of asv's result files were skipped: they have no records of layerbench's.")
    if not files:
        advice = "Run `asv run`. With --python=same, it saves results only when given --set-commit-hash."
        raise UsageError(f"{path} holds no readable asv results. {skipped[0] if skipped else advice}")

    names = Counter(file.name for file in files)
    runs: dict[str, Run] = {}
    for file in sorted(files, key=lambda file: file.order):
        name = file.name if names[file.name] == 1 else f"{file.name} ({file.environment})"
        runs[str(file.path) if name in runs else name] = file.run
    next(iter(runs.values())).skipped.extend(skipped)
    return runs
