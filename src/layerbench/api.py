"""`layerbench.benchmark`: the `run` command as a function."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from layerbench.cli.progress import progress_bar
from layerbench.harness.config.expand import RunPlan, expand
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.errors import UsageError
from layerbench.harness.records.case import override_text
from layerbench.harness.records.record import Record, Run, read_records, stored_traces
from layerbench.harness.scheduler.cluster import launch
from layerbench.harness.scheduler.folders import claim_folder
from layerbench.harness.scheduler.resume import finished_records
from layerbench.harness.scheduler.schedule import run
from layerbench.reports.output.table import results_table


def _plain(value: Any) -> Any:
    """Paths, ranges and NumPy's arrays and numbers as Python's own types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def keyword_overrides(keys: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Keywords as the command line's KEY=VALUE arguments."""
    for name, value in keys.items():
        if isinstance(value, Mapping) and name != "frameworks":
            yield from keyword_overrides(value, f"{prefix}{name}.")
            continue
        # `name` picks the group's option, since one keyword cannot be both a name and a mapping.
        key = prefix.rstrip(".") if name == "name" else f"{prefix}{name}"
        value = _plain(value)
        values = value if isinstance(value, list) else [value]
        if not values:
            raise UsageError(f"{key} has no values. Give it some, or leave it out.")
        # A user's class takes options that no config lists.
        add = "++" if "_target_" in keys and name != "name" else ""
        yield f"{add}{key}={','.join(map(override_text, values))}"


def benchmark(*overrides: str, config_dir: str | os.PathLike[str] | None = None, **keys: Any) -> pd.DataFrame:
    """Measure as `layerbench run -m` does, and return the table of `results.csv`. A notebook also draws it.

    Keys come as override strings, as keywords, or both. A list sweeps, and a mapping sets a group's keys:

        benchmark("workload.cell=gru", workload={"hidden_size": [64, 128]}, impl={"name": "scan", "fusion": "gates"})

    With `out`, the records, CSV and report are kept in that folder. Bad arguments raise `UsageError`, and a
    launcher's shard that ends unfinished raises `RuntimeError`.
    """
    plan = expand([*overrides, *keyword_overrides(keys)], [os.fspath(config_dir)] if config_dir else [], multirun=True)
    records = measure_plan(plan).records
    table = results_table(records)
    # On this one object, so that it stays a plain DataFrame, and so do its slices, copies and pickles.
    object.__setattr__(table, "_repr_html_", partial(_notebook_view, table, records))
    return table


def _notebook_view(table: pd.DataFrame, records: list[Record]) -> str:
    from layerbench.reports.output.notebook import results_html

    return results_html(records) + (pd.DataFrame._repr_html_(table) or "")


def measure_plan(plan: RunPlan) -> Run:
    """Measure under a progress bar. With `out` or a launcher, the run's folder also gets the report."""
    bar = progress_bar(wanted=not plan.in_process)
    if plan.out is None and not plan.launcher:
        with tempfile.TemporaryDirectory(prefix="layerbench-") as scratch, bar as progress:
            records = run(plan.cases, Path(scratch), in_process=plan.in_process, progress=progress)
            return _with_traces(records, Path(scratch))
    with claim_folder(plan) as folder, bar as progress:
        if not plan.launcher:
            records = run(plan.cases, folder, plan.resume, plan.in_process, progress)
        elif failures := launch(plan, folder, progress):
            raise RuntimeError("\n".join([*failures, f"To go on, add resume=True and out={str(folder)!r}."]))
        else:
            stored = finished_records(plan.cases, folder, retry=False)
            records = [stored[case.identity] for case in plan.cases]
        if records:
            with untimed_work(case.device for case in plan.cases):
                from layerbench.reports.output.write import write_report

                write_report({folder.resolve().name: read_records(folder)}, folder / "report.html")
        return _with_traces(records, folder)


def _with_traces(records: list[Record], folder: Path) -> Run:
    """The traces are read now, since the folder may not last."""
    traces = stored_traces(folder, records)
    return Run(records, traces={identity: partial(bytes, read()) for identity, read in traces.items()})
