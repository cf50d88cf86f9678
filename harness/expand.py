"""The one path from overrides to cases, for the command line, `benchmark` and asv."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, cast

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerbench.harness.case import Case, override_text
from layerbench.harness.compose import MAX_CASES, Axis, Composer, first_line, suggest, too_many_cases
from layerbench.harness.errors import UsageError
from layerbench.harness.machine import default_device
from layerbench.harness.resolve import GROUPS, Resolver
from layerbench.harness.sweeps import ONLY, Point, points
from layerbench.harness.validate import assign, out_of_bounds

RUN_KEYS = ("out", "resume", "shard", "shards", "in_process")
"""These say how the whole run goes, so they cannot be swept."""


@dataclass(frozen=True)
class Plan:
    """`cases` are those of this shard, and `sharded` says that other shards may share the folder."""

    cases: list[Case]
    out: Path | None = None
    resume: bool = False
    sharded: bool = False
    in_process: bool = False


def _is_for_hydra(composer: Composer, key: str) -> bool:
    """Whether Hydra applies this override while composing. Other values are set on each case's copy."""
    return key.startswith(("hydra.", "hydra/", "sweep.")) or (key not in GROUPS and bool(composer.options(key)))


def _for_hydra(composer: Composer, axes: Sequence[Axis], values: Sequence[Any]) -> list[str]:
    overrides = []
    for axis, value in zip(axes, values, strict=True):
        if _is_for_hydra(composer, axis.key):
            options = composer.options(axis.key)
            if options and value is not None and value not in options:
                raise UsageError(f"{axis.key}={value} does not exist. {suggest(str(value), options)}")
            overrides.append(f"{axis.prefix}{axis.key}={override_text(value)}")
    return overrides


def with_defaults(composer: Composer, axes: list[Axis]) -> list[Axis]:
    """The overrides, with what they imply: `sweep=quick` when nothing says what to measure."""
    keys = {axis.key for axis in axes}
    if "impl._target_" in keys and "impl" not in keys:
        axes = [Axis("impl", ["custom"]), *axes]
    if not any(key.startswith(("workload", "sweep")) or (key != "impl" and composer.options(key)) for key in keys):
        axes = [Axis("sweep", ["quick"]), *axes]
    return axes


def _axes(composer: Composer, overrides: Sequence[str], multirun: bool) -> tuple[list[Axis], DictConfig]:
    """The command line's overrides over those in `hydra.sweeper.params`, and the first job's config."""
    axes = with_defaults(composer, [composer.parse(text) for text in overrides])
    config = composer.compose(_for_hydra(composer, axes, [axis.values[0] for axis in axes]))
    if config.hydra.runtime.choices["hydra/launcher"] != "basic":
        raise UsageError("Only Hydra's basic launcher is supported. To spread a sweep out, use shard and shards.")
    listed = config.hydra.sweeper.get("params") or {}
    for axis in axes:
        if len(axis.values) > 1 and not (multirun or listed or config.hydra.mode == RunMode.MULTIRUN):
            raise UsageError(f"{axis.key} has several values. Add -m to sweep over them.")
    params = [composer.parse(f"{key}={value}") for key, value in listed.items()]
    return list({axis.key: axis for axis in params + axes}.values()), config


def _settings(config: DictConfig, axes: Sequence[Axis]) -> DictConfig:
    settings = copy.deepcopy(config)
    for axis in axes:
        if axis.key in RUN_KEYS:
            if len(axis.values) > 1:
                raise UsageError(f"{axis.key} applies to the whole run. Give it one value.")
            value = axis.values[0]
            if axis.key == "out" and isinstance(value, str):
                value = value.replace("${", "\\${")
            if reason := assign(settings, axis.key, value):
                raise UsageError(reason)
    if reason := out_of_bounds(settings):
        raise UsageError(reason)
    if settings.shard >= settings.shards:
        raise UsageError(f"shard counts from 0. With shards={settings.shards}, give at most {settings.shards - 1}.")
    if settings.resume and not settings.out:
        raise UsageError("resume=true needs the run to go on with. Add out=FOLDER.")
    return settings


def _jobs(composer: Composer, axes: Sequence[Axis]) -> Iterator[tuple[list[str], str, Point]]:
    """Each point of each job of the multirun, with the job's Hydra overrides and its sweep's name."""
    described: dict[tuple[str, ...], tuple[dict[str, Any], dict[str, Any], list[Any]]] = {}
    for values in product(*(axis.values for axis in axes)):
        groups = _for_hydra(composer, axes, values)
        if tuple(groups) not in described:
            config = composer.compose(groups)
            try:
                whole = cast(dict[str, Any], OmegaConf.to_container(config.sweep, resolve=False))
                race = cast(list[Any], OmegaConf.to_container(config.impl.get("entrants") or OmegaConf.create([])))
            except OmegaConfBaseException as error:
                raise UsageError(f"Cannot read the sweep: {first_line(error)}. Check its YAML file.") from None
            described[tuple(groups)] = dict(config.hydra.runtime.choices), whole, race
        choices, sweep, race = described[tuple(groups)]
        pins = {"impl": choices["impl"]} | {
            axis.key: value
            for axis, value in zip(axes, values, strict=True)
            if axis.key not in RUN_KEYS and not _is_for_hydra(composer, axis.key)
        }
        if pins["impl"] == "race":
            del pins["impl"]
        for point in points(sweep, race, pins):
            yield groups, choices["sweep"] or "", {"workload": choices["workload"]} | point


def _refuse_unknown(keys: set[str], known: set[str]) -> None:
    for key in sorted(keys - {*GROUPS, ONLY}):
        if key in RUN_KEYS:
            raise UsageError(f"{key} applies to the whole run, so a sweep cannot set it. Give it on the command line.")
        if key not in known:
            bare = [name for name in sorted(known) if name.endswith("." + key)]
            advice = suggest(bare[0] if bare else key, known)
            if not advice.startswith("Did"):
                group = key.rpartition(".")[0]
                advice = suggest(key, [name for name in known if name.rpartition(".")[0] == group] or known)
            raise UsageError(f"{key} is not an option. {advice}")


def _shard(cases: Sequence[Case], shard: int, shards: int) -> list[Case]:
    places = {contest: index for index, contest in enumerate(dict.fromkeys(case.contest for case in cases))}
    return [case for case in cases if places[case.contest] % shards == shard]


def expand(overrides: Sequence[str], config_dirs: Sequence[str] = (), multirun: bool = False) -> Plan:
    """Raises UsageError for a bad key, and for a bad value if it leaves no case to measure."""
    composer = Composer(config_dirs)
    axes, config = _axes(composer, overrides, multirun)
    settings = _settings(config, axes)
    if math.prod(len(axis.values) for axis in axes) > MAX_CASES:
        raise too_many_cases()
    jobs = list(islice(_jobs(composer, axes), MAX_CASES + 1))
    if len(jobs) > MAX_CASES:
        raise too_many_cases()

    resolver = Resolver(composer, tuple(str(Path(folder).resolve()) for folder in config_dirs), default_device())
    added = {axis.key for axis in axes if axis.prefix}
    unique: dict[str, Case] = {}
    for groups, sweep, point in jobs:
        if case := resolver.resolve(groups, sweep, point, added):
            twin = unique.setdefault(case.identity, case)
            if (twin.seed, twin.timing) != (case.seed, case.timing) and twin.sweep == case.sweep:
                raise UsageError(
                    "Cases that differ only in seed, or in a timing key other than kind, would share one record. "
                    "Make a run for each value."
                )
            if case.invalid and not twin.invalid:
                raise UsageError(case.invalid)
    cases = list(unique.values())
    if resolver.known_keys:
        _refuse_unknown({key for _, _, point in jobs for key in point}, resolver.known_keys)
    if not cases:
        raise UsageError("The sweep has no case for this device. Leave device out, or choose another sweep.")
    if all(case.invalid for case in cases):
        raise UsageError(cases[0].invalid)
    if settings.in_process:
        cases = [replace(case, timing=replace(case.timing, processes=1)) for case in cases]
    return Plan(
        cases=_shard(cases, settings.shard, settings.shards),
        out=Path(settings.out).expanduser() if settings.out else None,
        resume=settings.resume,
        sharded=settings.shards > 1,
        in_process=settings.in_process,
    )
