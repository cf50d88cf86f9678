"""Setting and checking the values of a composed config."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerbench.harness.compose import first_line, suggest

TYPE_NAMES: dict[object, str] = {
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    bool: "true or false",
}


def schema_fields(node: DictConfig) -> dict[str, dataclasses.Field[Any]]:
    """Empty for a node that has no schema, as a user's implementation need not."""
    schema = OmegaConf.get_type(node)
    return (
        {field.name: field for field in dataclasses.fields(schema)}
        if schema and dataclasses.is_dataclass(schema)
        else {}
    )


def keys_of(node: DictConfig, prefix: str = "") -> Iterator[str]:
    for name, value in node.items_ex(resolve=False):
        yield f"{prefix}{name!s}"
        if isinstance(value, DictConfig):
            yield from keys_of(value, f"{prefix}{name!s}.")


def assign(config: DictConfig, key: str, value: Any) -> str | None:
    """Set a key, or say why the value does not fit its type."""
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent) if parent else config
    try:
        if isinstance(node, DictConfig) and name in node.keys() and name in ("timing", "sweep"):  # noqa: SIM118
            return f"{key} is a group of keys. Set them one by one."
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    except (OmegaConfBaseException, ValueError) as error:
        field = schema_fields(node).get(name) if isinstance(node, DictConfig) else None
        if field and field.type in TYPE_NAMES:
            return f"{key}={value} is not valid. Give {TYPE_NAMES[field.type]}."
        return f"{key}={value} is not valid: {first_line(error)}. See layerbench run --help."
    return None


def out_of_bounds(node: DictConfig, prefix: str = "") -> str | None:
    """Why the first value that breaks its schema's choices or range does so."""
    for name, field in schema_fields(node).items():
        if "choices" in field.metadata and node[name] not in field.metadata["choices"]:
            return f"{prefix}{name}={node[name]} is not valid. {suggest(node[name], field.metadata['choices'])}"
        if "range" in field.metadata and node[name] is not None:
            low, high = field.metadata["range"]
            if not low <= node[name] <= high:
                return f"{prefix}{name}={node[name]} is out of range. Give a value from {low:,} to {high:,}."
    return None
