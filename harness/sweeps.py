"""From a sweep's description to its points: the keys that each case sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from layerbench.harness.errors import UsageError
from layerbench.harness.overrides import ALIASES

Keys = dict[str, Any]


@dataclass(frozen=True)
class Point:
    """`own` are the options written beside its implementation, where others may be meant for a rival.

    `only` keeps the point only where its implementation lands on that device.
    """

    keys: Keys
    own: frozenset[str] = frozenset()
    only: str | None = None


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Keys:
    flat: Keys = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat |= _flatten(value, key + ".") if isinstance(value, Mapping) else {ALIASES.get(key, key): value}
    return flat


def _entrants(listed: Any) -> list[Keys]:
    entrants = []
    for entry in listed if isinstance(listed, list) else [listed]:
        entry = {"impl": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping) or not isinstance(entry.get("impl"), str):
            raise UsageError(
                f"{entry!r} in a sweep's impls names no implementation. Write jax, or {{impl: jax, unroll: 8}}."
            )
        entrants.append(
            {
                key if key in ("impl", "only") else f"impl.{str(key).removeprefix('impl.')}": value
                for key, value in entry.items()
            }
        )
    return entrants


def _rows(sweep: Mapping[str, Any]) -> Iterator[tuple[Keys, list[Keys]]]:
    """Each row's axes, and the implementations listed for it."""
    shared = _flatten(sweep["axes"])
    for row in sweep["rows"] or [{}]:
        if not isinstance(row, Mapping):
            raise UsageError(f"{row!r} in a sweep's rows is not a mapping. Write {{workload.hidden_size: 64}}.")
        axes = shared | _flatten(row)
        listed = axes.pop("impls", None) or ([] if "impl" in row else sweep["impls"])
        if listed and "impl" in axes:
            raise UsageError("The sweep names implementations both in impl and in impls. Keep only impls.")
        yield axes, _entrants(listed)


def _grid(axes: Keys) -> Iterator[Keys]:
    lists = {key: value if isinstance(value, list) else [value] for key, value in axes.items()}
    if empty := [key for key, values in lists.items() if not values]:
        raise UsageError(f"The sweep's axis {empty[0]} has no values. Give it some, or remove it.")
    return (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def _point(keys: Keys, variant: Keys) -> Point:
    if (only := keys.pop("only", None)) not in (None, "cpu", "gpu"):
        raise UsageError(f"only: {only} in the sweep is not a device. Use cpu or gpu.")
    return Point(keys, frozenset(key for key in variant if key.startswith("impl.")), only)


def points(sweep: Mapping[str, Any], race: Sequence[Any], pins: Keys) -> Iterator[Point]:
    """`pins` replace the sweep's axes. A pinned `impl` keeps just the sweep's variants of it, if it lists any."""
    rows = list(_rows(sweep))
    if "impl" in pins:
        kept = [(axes, [one for one in entrants if one["impl"] == pins["impl"]]) for axes, entrants in rows]
        rows = [row for row in kept if row[1]] or [(axes, [{}]) for axes, _ in rows]
    pinned = {key: [value] for key, value in pins.items()}
    for axes, listed in rows:
        entrants = listed or ([{}] if "impl" in axes else _entrants(list(race)))
        for shared in _grid(axes | pinned):
            for entrant in entrants:
                yield from (_point(shared | variant | pins, variant) for variant in _grid(entrant))
