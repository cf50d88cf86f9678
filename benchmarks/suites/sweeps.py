"""A suite for each chosen sweep, with a parameter value for each of its cases.

asv imports this module again for every figure, so layerbench is imported only to discover and to measure.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from asv_runner.benchmarks.mark import SkipNotImplemented

Reading = dict[str, Any]
Readings = dict[str, dict[str, Reading]]

if "LAYERBENCH_ASV_SCRATCH" not in os.environ:
    raise SystemExit('These suites need the plugins in benchmarks/plugins. Copy "plugins" from asv.conf.json.')
SCRATCH = Path(os.environ["LAYERBENCH_ASV_SCRATCH"])


def _plan() -> dict[str, dict[str, str]]:
    """Sweep -> parameter value -> case identity, as first discovered.

    asv names a parameter by its position. Were each commit to list its own cases, one that adds a case to a sweep
    would file its figures under its neighbours' names.
    """
    path = SCRATCH / "plan.json"
    if not path.exists():
        from ._harness import discover

        path.write_text(json.dumps(discover()))
    plan: dict[str, dict[str, str]] = json.loads(path.read_text())
    return plan


def _figure(reading: Reading | None, key: str) -> float | dict[str, Any]:
    if reading and reading["failure"]:
        raise SystemExit(reading["failure"])
    if not reading or not reading[key]:
        raise SkipNotImplemented
    samples: list[float] = reading[key]
    # In this form asv works out its own statistics.
    return {"samples": samples, "number": 1} if len(samples) > 1 else samples[0]


class _Suite:
    sweep: str
    param_names = ("case",)
    # Without a version, asv drops the history whenever this file is edited. Raise it when a figure changes meaning.
    version = "1"

    def setup_cache(self) -> Readings:
        from ._harness import measure

        return {sweep: measure(sweep, cases) for sweep, cases in _plan().items()}

    # The harness limits each case's time, and a sweep may be of any length.
    setup_cache.timeout = 7 * 24 * 3600  # type: ignore[attr-defined]

    def track_time(self, readings: Readings, case: str) -> float | dict[str, Any]:
        reading = readings[self.sweep].get(case)
        if reading:
            with (SCRATCH / "reported.jsonl").open("a") as file:
                print(json.dumps([repr(case), reading["record"]]), file=file)
        return _figure(reading, "seconds")

    track_time.unit = "seconds"  # type: ignore[attr-defined]

    def track_peak_memory(self, readings: Readings, case: str) -> float | dict[str, Any]:
        return _figure(readings[self.sweep].get(case), "bytes")

    track_peak_memory.unit = "bytes"  # type: ignore[attr-defined]


for _sweep, _cases in _plan().items():
    # asv reads `-` and `.` in a name as separators, and ignores a name that starts with `_`.
    _name = re.sub(r"\W", "_", _sweep).lstrip("_")
    if _name in globals():
        raise SystemExit(f"asv's name for the sweep {_sweep} would be {_name}, which is taken. Rename the sweep.")
    globals()[_name] = type(_name, (_Suite,), {"sweep": _sweep, "params": [list(_cases)]})
