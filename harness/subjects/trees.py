"""Inputs and outputs in nested tuples, lists, dicts and dataclasses. A leaf is named by its path, as in `y.logits`."""

import copy
import dataclasses
import re
from collections import Counter, UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from layerbench.harness.subjects.adapters.base import Input


def _child(path: str, key: object) -> str:
    # A name is also part of the name of a file of test data.
    return f"{path}.{re.sub(r'[^A-Za-z0-9_.-]', lambda found: f'%{ord(found[0]):x}', str(key))}"


def _is_record(tree: Any) -> bool:
    return dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping | type | Input)


def _attributes(record: Any) -> dict[str, Any]:
    """A class with slots has no `__dict__`."""
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _walk(tree: Any, path: str, keys: tuple[object, ...]) -> Iterator[tuple[str, tuple[object, ...], Any]]:
    if _is_record(tree):
        tree = _attributes(tree)
    if not isinstance(tree, Mapping | tuple | list):
        yield path, keys, tree
        return
    for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _walk(branch, _child(path, key), (*keys, key))


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each has a name of its own. Paths that read alike, as with the keys 1 and "1", become `y.1` and `y.1~2`."""
    found = list(_walk(tree, path, ()))
    names = [name for name, _, _ in found]
    if len(set(names)) < len(names):
        # Numbered by their keys, since a rival may fill its dict in another order.
        spellings = [[(type(key).__name__, str(key)) for key in keys] for _, keys, _ in found]
        seen = Counter[str]()
        for index in sorted(range(len(found)), key=spellings.__getitem__):
            seen[name := names[index]] += 1
            names[index] = name if seen[name] == 1 else f"{name}~{seen[name]}"
    return zip(names, (leaf for _, _, leaf in found), strict=True)


def _mapping_like(tree: Any, items: dict[Any, Any]) -> Any:
    """A subclass of dict may have a constructor that takes other arguments, and attributes beside its items."""
    if isinstance(tree, dict | UserDict) and not getattr(tree, "__dict__", {}).keys() & items.keys():
        with suppress(Exception):  # It may be frozen.
            own = copy.copy(tree)
            for key, branch in items.items():
                own[key] = branch
            return own
    return type(tree)(items)


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """The same containers, with each leaf replaced by `change(path, leaf)`. Two paths may read alike."""
    kind: Any = type(tree)
    if isinstance(tree, Mapping):
        items = {key: map_leaves(change, branch, _child(path, key)) for key, branch in tree.items()}
        return _mapping_like(tree, items)
    # One that can be called is a model, as a Linen module is, and its parts may refer back to it.
    if _is_record(tree) and not callable(tree):
        record = copy.copy(tree)
        for name, branch in map_leaves(change, _attributes(tree), path).items():
            object.__setattr__(record, name, branch)  # It may be frozen.
        return record
    if isinstance(tree, tuple | list):
        branches = [map_leaves(change, branch, _child(path, index)) for index, branch in enumerate(tree)]
        # Not its constructor, which may check its fields, as `PackedSequence`'s does.
        return kind._make(branches) if hasattr(tree, "_fields") else kind(branches)
    return change(path, tree)
