"""Writing a report's files."""

from collections.abc import Mapping
from pathlib import Path

from layerbench.harness.records import Run
from layerbench.impls.files import write_atomically
from layerbench.reports.rows import make_rows
from layerbench.reports.spreadsheet import csv_bytes
from layerbench.reports.table import rows_table


def write_report(runs: Mapping[str, Run], path: Path, baseline: str | None = None) -> None:
    table = rows_table(make_rows({name: run.records for name, run in runs.items()}))
    write_atomically(
        path.with_name("results.csv" if path.name == "report.html" else f"{path.stem}.csv"), csv_bytes(table)
    )
    write_atomically(path, table.to_html().encode())
