"""`layerbench.benchmark`: the `run` command as a function."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from layerbench.harness.case import override_text
from layerbench.harness.expand import expand
from layerbench.harness.folders import claim_folder
from layerbench.harness.records import read_records
from layerbench.harness.schedule import run
from layerbench.reports.table import results_table


def _overrides(keys: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in keys.items():
        if isinstance(value, Mapping):
            yield from _overrides(value, f"{prefix}{name}.")
            continue
        # `name` picks the group's option, since one keyword cannot be both a name and a mapping.
        key = prefix.rstrip(".") if name == "name" else f"{prefix}{name}"
        values = value if isinstance(value, list | tuple | range) else [value]
        plain = [
            os.fspath(v) if isinstance(v, os.PathLike) else v.tolist() if hasattr(v, "tolist") else v for v in values
        ]
        yield f"{key}={','.join(map(override_text, plain))}"


def benchmark(*overrides: str, config_dir: str | os.PathLike[str] | None = None, **keys: Any) -> pd.DataFrame:
    """Measure as `layerbench run -m` does, and return the table of `results.csv`.

    Keys come as override strings, as keywords, or both. A list sweeps, and a mapping sets a group's keys:

        benchmark("workload.cell=gru", workload={"hidden_size": [64, 128]}, impl={"name": "scan", "fusion": "gates"})

    With `out`, the records, CSV and report are kept in that folder. Bad arguments raise `UsageError`.
    """
    plan = expand([*overrides, *_overrides(keys)], [os.fspath(config_dir)] if config_dir else [], multirun=True)
    if plan.out is None:
        with tempfile.TemporaryDirectory(prefix="layerbench-") as scratch:
            return results_table(run(plan.cases, Path(scratch), in_process=plan.in_process))
    from layerbench.reports.write import write_report

    folder = claim_folder(plan)
    records = run(plan.cases, folder, plan.resume, plan.in_process)
    if records:
        write_report({folder.resolve().name: read_records(folder)}, folder / "report.html")
    return results_table(records)
