"""`layerbench.race`: the fastest correct way to run your own model or function."""

import gzip
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from layerbench.api import keyword_overrides, measure_plan
from layerbench.conf.schema import RunSchema, TimingSchema
from layerbench.harness.config.subjects import subject_plan
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.errors import UsageError, nearest
from layerbench.harness.records.record import Record, Run
from layerbench.harness.scratch import scratch_folder
from layerbench.harness.subjects.adapters import adapter_for, adapter_of_array, loaded_adapters
from layerbench.harness.subjects.adapters.base import TYPE_NAMES
from layerbench.harness.subjects.bundle import placed_copy
from layerbench.harness.subjects.describe import describe
from layerbench.harness.subjects.model_files import as_model
from layerbench.harness.subjects.recipes import AS_GIVEN, Recipe
from layerbench.harness.subjects.trees import leaves
from layerbench.harness.subjects.work import SUBJECT
from layerbench.harness.subjects.workload_file import PLAIN, listed
from layerbench.impls.files import expand_home, write_atomically
from layerbench.reports.analysis.rows import make_rows
from layerbench.reports.output.breakdown import breakdown_table
from layerbench.reports.output.ranking import by_name, fastest_first, ranking_html, ranking_text, winner_name
from layerbench.reports.output.table import results_table


@dataclass(repr=False)
class Race:
    """What `race` found. Printing it, or showing it in a notebook, gives the ranking."""

    _run: Run
    _subject: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def _records(self) -> list[Record]:
        return self._run.records

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each rival and variant, with the columns of `results.csv`."""
        return results_table(self._records)

    @property
    def winner(self) -> str | None:
        """The label of the fastest verified row, such as `torch compile`. None if no row was verified.

        If several types or devices were raced, the winner's follows.
        """
        return winner_name(self._records)

    @property
    def _ranked(self) -> list[tuple[Record, Recipe]]:
        if not (ranked := fastest_first(self._records)):
            raise UsageError(f"Nothing was verified, so there is no winner.\n{self}")
        return [(record, record.case.source.recipe) for record in ranked if record.case.source]

    @property
    def code(self) -> str:
        """Lines that make the winner, `fast`, from `model` and the example's `args` and `kwargs`."""
        return self._ranked[0][1].code()

    @cached_property
    def best(self) -> Any:
        """The winner, ready to call. A model is copied first, so yours stays as it is.

        A process has one Keras backend. If another won, this warns, and gives the fastest variant on this one.
        """
        record, recipe = next((one for one in self._ranked if one[1].runs_at_home), self._ranked[0])
        if not self._ranked[0][1].runs_at_home:
            cause = f"{self.winner} won, but Keras is on another backend here. Set KERAS_BACKEND as result.code says."
            if not recipe.runs_at_home:
                raise UsageError(cause)
            warnings.warn(f"{cause} Until then, best is {record.case.label}.", stacklevel=3)
        with untimed_work([recipe.device]):
            return self._made(record, recipe)

    def _made(self, record: Record, recipe: Recipe) -> Any:
        model = self._subject[record.case.impl.name] if isinstance(self._subject, Mapping) else self._subject
        moved = "moved" in recipe.traits
        if recipe.framework == "torch" and (recipe.cast or moved):
            model = placed_copy(model, recipe.device, recipe.cast, had_gpu=not moved)
        if recipe.variant == AS_GIVEN and not recipe.changes_model:
            return model
        adapter = adapter_for(recipe.framework)
        args, kwargs = adapter.moved((self._args, self._kwargs), moved, recipe.cast)
        return adapter.bring_home(adapter.open(as_model(model)), lambda own: recipe.run(own, args, kwargs)["fast"])

    @cached_property
    def profile(self) -> pd.DataFrame:
        """Where a step's time goes: the `calls`, `ms` and `share` of each module, op and kernel."""
        return breakdown_table(make_rows({"": self._records}))

    def trace(self, path: str | os.PathLike[str] = "trace.json.gz", label: str | None = None) -> Path:
        """Write the trace of the winner, or of the row with this label, and give its path. Perfetto opens it."""
        traces = {name: self._run.traces.get(one.case.identity) for name, one in by_name(self._records).items()}
        if not (read := traces.get(wanted := label or self.winner or "")):
            traced = ", ".join(repr(name) for name, read in traces.items() if read)
            advice = f"Give a label that has one: {traced}" if traced else "NumPy and CuPy have no profiler"
            raise UsageError(f"{wanted or 'This race'} has no trace. {advice}. timing.profile chooses the rows.")
        file = expand_home(os.fspath(path))
        write_atomically(file, read() if file.suffix == ".gz" else gzip.decompress(read()))
        return file

    def report(self, path: str | os.PathLike[str] = "report.html") -> Path:
        """Write the HTML report, with its CSV and charts beside it, and give its path."""
        with untimed_work(record.case.device for record in self._records):
            from layerbench.reports.output.write import write_report

            write_report({"race": self._run}, file := expand_home(os.fspath(path)))
        return file

    def __repr__(self) -> str:
        return ranking_text(self._records)

    def _repr_html_(self) -> str:
        return ranking_html(self._records)


def _likely_devices(asked: Any, subject: Any, call: Any) -> list[str]:
    """Where the race will run, as far as that is known before its subject is inspected."""
    models = subject.values() if isinstance(subject, Mapping) else [subject]
    on_gpu = any(isinstance(model, str | os.PathLike) for model in models) or any(
        (adapter := adapter_of_array(leaf)) and adapter.on_gpu(leaf) for _, leaf in leaves(call, "")
    )
    return [
        "gpu" if on_gpu and device == "auto" else device
        for device in map(str, listed("auto" if asked is None else asked))
    ]


def race(
    subject: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Any = None,
    mode: str = "forward",
    dtype: str | Sequence[str] | None = None,
    variants: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> Race:
    """Verify and time every sound way to run a model or a function, or several rivals of your own.

        result = layerbench.race(model, x)
        result = layerbench.race({"stock": stock, "mine": mine}, x, w)
        fast = result.best

    `subject` is a PyTorch, Flax or Keras model, the path of an ONNX or a Keras file, a function on the arrays of
    PyTorch, JAX, TensorFlow, CuPy or NumPy, or a dict of those by name. `inputs` and `kwargs` are an example of its
    arguments. A file needs none, and takes its free sizes as in `workload={"batch_size": 8}`. `reference` says what is
    right; by default that is the subject, or a dict's first entry, run in float64.

    `mode` is `forward` or `forward_backward`. `dtype` is one type or several, and by default the subject's own.
    `variants` names the ways to try, such as `["eager", "compile"]`: by default all that apply to a lone subject, and
    none for a dict. With `out`, the records and the report are kept in that folder. Other keys are as for `benchmark`:
    `device`, `seed` and `timing`. Bad arguments raise `UsageError`.
    """
    if not isinstance(mode, str):
        raise UsageError("A race has one mode, since the modes do different work. Call race once for each.")
    if dtype is not None and not all(isinstance(one, str) and one in TYPE_NAMES for one in listed(dtype)):
        raise UsageError(f"dtype is {dtype!r}. Name it as text, from {', '.join(TYPE_NAMES)}.")
    if arrays := [key for key, value in keys.items() if adapter_of_array(value) and value.ndim]:
        raise UsageError(f"{arrays[0]} is no key of race. Give keyword inputs as kwargs={{{arrays[0]!r}: ...}}.")
    known = [one.name for schema in (RunSchema, TimingSchema) for one in fields(schema)]
    if foreign := [key for key in keys if "." not in key and not nearest(key, known)]:
        own = "workload" if isinstance(subject, str | os.PathLike) else "kwargs"
        advice = f"If it is for the subject, write {own}={{{foreign[0]!r}: ...}}. help(layerbench.race) lists the keys."
        raise UsageError(f"{foreign[0]} is no key of race. {advice}")
    pins, seed = keys.pop("workload", {}), keys.get("seed")
    if not isinstance(pins, Mapping) or not all(isinstance(value, PLAIN) for value in pins.values()):
        raise UsageError('workload takes one number for each size, as in {"batch_size": 8}. Give arrays as inputs.')
    # A bad seed is refused with the other keys.
    seed = seed if isinstance(seed, int) and seed > 0 else 0
    given = {"mode": mode, "dtype": dtype, "out": out} | keys
    overrides = list(keyword_overrides({key: value for key, value in given.items() if value is not None}))
    with scratch_folder() as folder, ExitStack() as settings:
        with untimed_work(_likely_devices(keys.get("device"), subject, (inputs, kwargs))):
            found = describe(
                subject, inputs, {} if kwargs is None else kwargs, reference, folder / "subject.pickle", pins, seed
            )
            workload = {SUBJECT: found.name, "inputs": found.inputs, **pins}
            plan = subject_plan(found, workload, overrides, None if variants is None else listed(variants))
        if "" in sys.path:
            # An interactive interpreter's name for the current folder, which workers do not inherit.
            sys.path.insert(sys.path.index(""), here := str(Path.cwd()))
            settings.callback(sys.path.remove, here)
        for adapter in loaded_adapters() if plan.in_process else ():
            settings.enter_context(adapter.keeping_settings())
        return Race(measure_plan(plan), subject, inputs, dict(kwargs or {}))
