"""Composing configs with Hydra, and parsing its overrides."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from layerbench.conf import schema
from layerbench.harness.errors import UsageError

MAX_CASES = 20_000
ALIASES = {"workload.seqLength": "workload.seq_length", "workload.hiddenSize": "workload.hidden_size"}
VERSION_BASE = "1.3"


@dataclass(frozen=True)
class Axis:
    """One override, with each value that it sweeps. `prefix` is Hydra's `+` or `++`, or empty."""

    key: str
    values: list[Any]
    prefix: str = ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def suggest(word: str, known: Iterable[str]) -> str:
    """Advice for a word that is not among the known ones."""
    known = sorted(known)
    nearest = difflib.get_close_matches(word, known, 1, 0.7)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of {', '.join(known)}."


def too_many_cases() -> UsageError:
    return UsageError(f"The sweep has more than {MAX_CASES:,} cases, the limit for one run. Split it into several.")


class Composer:
    """Hydra's loader without its global state, so that a caller may be a Hydra application itself."""

    def __init__(self, config_dirs: Sequence[str]) -> None:
        schema.register()
        setup_globals()
        if not version.base_at_least("1.2"):
            version.setbase(VERSION_BASE)
        search_path = create_config_search_path("pkg://layerbench.conf")
        for folder in config_dirs:
            if not Path(folder).is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder. Name the one that holds sweep/ or impl/.")
            search_path.append("command-line", f"file://{Path(folder).resolve()}")
        self.loader = ConfigLoaderImpl(search_path)
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._options: dict[str, list[str]] = {}

    def options(self, group: str) -> list[str]:
        """Empty for a key that is not a config group."""
        if group not in self._options:
            self._options[group] = self.loader.get_group_options(group)
        return self._options[group]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """The whole config, Hydra's own node included. It is shared: copy it before changing it."""
        key = tuple(overrides)
        if key not in self._composed:
            try:
                self._composed[key] = self.loader.load_configuration("run", list(key), RunMode.RUN, from_shell=False)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                cause = " ".join(str(error).split("Config search path")[0].split())
                raise UsageError(f"Cannot compose {' '.join(key)}: {cause.rstrip('.')}. Check that config.") from None
        return self._composed[key]

    def parse(self, text: str) -> Axis:
        key, equals, value = text.partition("=")
        # A folder's name is taken as typed: Hydra's grammar refuses many that a file system allows.
        if key == "out" and equals and value != "null" and not value.startswith(("'", '"')):
            return Axis(key, [value])
        try:
            override = OverridesParser.create(self.loader).parse_override(text)
            values = self._values(override)
        except (HydraException, ValueError) as error:
            raise UsageError(
                f"Cannot read {text!r}: {first_line(error)}. Write KEY=VALUE, and quote odd values."
            ) from None
        if override.is_delete():
            raise UsageError(f"{text} would delete a key. Give it a value, or leave it out.")
        if len(values) > MAX_CASES:
            raise too_many_cases()
        if not values:
            raise UsageError(f"{text} gives no values. Widen it.")
        key = override.get_key_element()
        return Axis(
            ALIASES.get(key, key), values, "++" if override.is_force_add() else "+" if override.is_add() else ""
        )

    @staticmethod
    def _values(override: Override) -> list[Any]:
        if not override.is_sweep_override():
            return [override.value()]
        if not override.is_discrete_sweep():
            raise ValueError("it is not a list of values")
        return list(islice(override.sweep_iterator(Transformer.encode), MAX_CASES + 1))
