"""Expands a sweep's description into points, each of which is the values that one case sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from layerbench.harness.config.overrides import ALIASES
from layerbench.harness.config.shape_table import TYPES, RowOrigin, table_rows
from layerbench.harness.errors import UsageError

Keys = dict[str, Any]
CONDITIONS = ("cpu", "gpu", "recurrent", "feedforward", "convolutional")


@dataclass(frozen=True)
class Point:
    """The values that one case of a sweep sets.

    `own` are the options that were written in this implementation's entry, so it must accept them. Any other option may
    be meant for a rival. `only` holds the `CONDITIONS` under which the point is kept: its device, and whether its
    network has an RNN.
    """

    keys: Keys
    own: frozenset[str] = frozenset()
    only: frozenset[str] = frozenset()
    origin: RowOrigin = field(default_factory=RowOrigin)


@dataclass(frozen=True)
class _Row:
    """A row's axes merged with the sweep's, the implementations listed for it, and its location if it is from a CSV."""

    axes: Keys
    entrants: list[Keys]
    origin: RowOrigin


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Keys:
    """Nested mappings as dotted keys."""
    flat: Keys = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat |= _flatten(value, key + ".") if isinstance(value, Mapping) else {ALIASES.get(key, key): value}
    return flat


def _entrants(listed: Any) -> list[Keys]:
    """Each entry of `impls` as axes: `{impl: jax, unroll: 8}` has `impl` and `impl.unroll`."""
    entrants = []
    for entry in listed if isinstance(listed, list) else [listed]:
        entry = {"impl": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping) or not isinstance(entry.get("impl"), str):
            raise UsageError(
                f"{entry!r} in a sweep's impls names no implementation. Write jax, or {{impl: jax, unroll: 8}}."
            )
        entrant = {
            key if key in ("impl", "only") else f"impl.{str(key).removeprefix('impl.')}": value
            for key, value in entry.items()
        }
        # A list under `only` means that all its conditions apply, so it is wrapped to keep it from being swept.
        entrants.append(entrant | ({"only": [entrant["only"]]} if "only" in entrant else {}))
    return entrants


def _carried_over(axes: Keys, workload: str) -> Keys:
    """If `workload` overrides the sweep's own workload, drop the fixed sizes that the new one has no key for."""
    if workload not in TYPES or axes.get("workload", workload) == workload:
        return axes
    missing = {key for key in axes if key.startswith("workload.") and key.partition(".")[2] not in TYPES[workload]}
    return {key: value for key, value in axes.items() if key not in missing or isinstance(value, list)}


def _rows(sweep: Mapping[str, Any], pins: Keys) -> Iterator[_Row]:
    shared = _carried_over(_flatten(sweep["axes"]), str(pins.get("workload")))
    rows = [(row, RowOrigin()) for row in sweep["rows"]] + table_rows(sweep, shared, pins)
    for row, origin in rows or [({}, RowOrigin())]:
        if not isinstance(row, Mapping):
            raise UsageError(f"{row!r} in a sweep's rows is not a mapping. Write {{workload.hidden_size: 64}}.")
        axes = shared | _flatten(row)
        listed = axes.pop("impls", None) or ([] if "impl" in row else sweep["impls"])
        if listed and "impl" in axes:
            raise UsageError("The sweep names implementations both in impl and in impls. Keep only impls.")
        yield _Row(axes, _entrants(listed), origin)


def _grid(axes: Keys) -> Iterator[Keys]:
    lists = {key: _listed(value) for key, value in axes.items()}
    if empty := [key for key, values in lists.items() if not values]:
        raise UsageError(f"The sweep's axis {empty[0]} has no values. Give it some, or remove it.")
    return (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _point(keys: Keys, variant: Keys, origin: RowOrigin) -> Point:
    only = [condition for condition in _listed(keys.pop("only", None)) if condition is not None]
    if unknown := [condition for condition in only if condition not in CONDITIONS]:
        raise UsageError(f"only: {unknown[0]} in the sweep is not a condition. Use one of {', '.join(CONDITIONS)}.")
    return Point(keys, frozenset(key for key in variant if key.startswith("impl.")), frozenset(only), origin)


def _of_workload(rows: list[_Row], workload: Any) -> list[_Row]:
    """The rows for this workload, or that name none. If there are no such rows, all rows are run on this workload."""
    return [row for row in rows if workload in _listed(row.axes.get("workload", workload))] or rows


def _of_impl(rows: list[_Row], impl: Any) -> list[_Row]:
    """The rows that list this implementation, narrowed to its variants. If none does, all rows, with its defaults."""
    narrowed = (replace(row, entrants=[one for one in row.entrants if one["impl"] == impl]) for row in rows)
    return [row for row in narrowed if row.entrants] or [replace(row, entrants=[{}]) for row in rows]


def points(sweep: Mapping[str, Any], race: Sequence[Any], pins: Keys) -> Iterator[Point]:
    """The sweep's points. `pins` override its axes, and `race` lists the implementations for a row that names none."""
    rows = list(_rows(sweep, pins))
    if "workload" in pins:
        rows = _of_workload(rows, pins["workload"])
    if "impl" in pins:
        rows = _of_impl(rows, pins["impl"])
    pinned = {key: [value] for key, value in pins.items()}
    for row in rows:
        entrants = row.entrants or ([{}] if "impl" in row.axes else _entrants(list(race)))
        for shared in _grid(row.axes | pinned):
            for entrant in entrants:
                yield from (_point(shared | variant | pins, variant, row.origin) for variant in _grid(entrant))
