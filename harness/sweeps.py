"""From a sweep's description to its points: the keys that each case sets."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from layerbench.harness.compose import ALIASES
from layerbench.harness.errors import UsageError

Point = dict[str, Any]
ONLY = "only"
"""Keeps a point only where its implementation lands on this device."""


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Point:
    flat: Point = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat |= _flatten(value, key + ".") if isinstance(value, Mapping) else {ALIASES.get(key, key): value}
    return flat


def _entrant(entry: Any) -> Point:
    if isinstance(entry, str):
        return {"impl": entry}
    if not isinstance(entry, Mapping) or not isinstance(entry.get("impl"), str):
        raise UsageError(
            f"{entry!r} in a sweep's impls names no implementation. Write jax, or {{impl: jax, unroll: 8}}."
        )
    return {key if key in ("impl", ONLY) else f"impl.{key}": value for key, value in entry.items()}


def _grid(axes: Point) -> Iterator[Point]:
    lists = {key: value if isinstance(value, list) else [value] for key, value in axes.items()}
    for key, values in lists.items():
        if not values:
            raise UsageError(f"The sweep's axis {key} has no values. Give it some, or remove it.")
    for values in product(*lists.values()):
        yield dict(zip(lists, values, strict=True))


def points(sweep: Mapping[str, Any], race: Sequence[Any], pins: Point) -> Iterator[Point]:
    """`pins` replace the sweep's axes. A pinned `impl` keeps the sweep's variants of it, if it lists any."""
    pinned = {key: [value] for key, value in pins.items()}
    for row in sweep["rows"] or [{}]:
        if not isinstance(row, Mapping):
            raise UsageError(f"{row!r} in a sweep's rows is not a mapping. Write {{workload.hidden_size: 64}}.")
        axes = _flatten(sweep["axes"]) | _flatten(row)
        listed = axes.pop("impls", None) or sweep["impls"]
        entrants = [_entrant(entry) for entry in (listed if isinstance(listed, list) else [listed])]
        if "impl" in pins:
            entrants = [entrant for entrant in entrants if entrant["impl"] == pins["impl"]] or [{}]
        elif not entrants:
            entrants = [{}] if "impl" in axes else [_entrant(entry) for entry in race]
        for shared in _grid(axes | pinned):
            for entrant in entrants:
                for variant in _grid(entrant):
                    yield shared | variant | pins
