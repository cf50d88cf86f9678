"""Resolves a job into a `Case`. A pin is a value that the command line or a sweep sets for a key."""

import copy
import json
from dataclasses import replace
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from layerbench.conf.schema import RnnSchema, SweepSchema
from layerbench.harness.config.compose import RACE, Composer
from layerbench.harness.config.env_flags import flags_from_environment
from layerbench.harness.config.groups import impl_choice, variant, workload_choice
from layerbench.harness.config.jobs import Job
from layerbench.harness.config.validate import (
    as_written,
    assign,
    check_bounds,
    keys_of,
    resolved,
    schema_fields,
    unknown_key,
    unresolvable,
)
from layerbench.harness.errors import UsageError
from layerbench.harness.records.case import META_KEYS, PYTHON, Case, Choice, Timing
from layerbench.harness.records.workloads import build_network
from layerbench.impls.base import Device


def _group(pins: dict[str, Any], group: str) -> dict[str, Any]:
    """The pinned values of one config group, without the group's prefix."""
    return {key.partition(".")[2]: value for key, value in pins.items() if key.startswith(group + ".")}


def _reason(error: Exception) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no value. Give it one."
    if isinstance(error, OmegaConfBaseException):
        return unresolvable(error)
    return str(error)


class Resolver:
    """Builds the cases of one run. `known_keys` gathers the keys that any of their configs had."""

    def __init__(self, composer: Composer, default_device: Device) -> None:
        self._composer, self._default_device = composer, default_device
        self._bases: dict[tuple[str, ...], tuple[DictConfig, set[str]]] = {}
        self.known_keys: set[str] = set()

    def resolve(self, job: Job) -> Case | None:
        """The job's case, marked invalid if a value is bad. None if the sweep's `only` condition excludes it."""
        for group, name in (("workload", job.workload), ("impl", job.impl)):
            if name == RACE:
                raise UsageError("A sweep cannot list race. Leave impls out, and all implementations race.")
            if name not in self._composer.options(group):
                return self._invalid(job, job.pins, job.point.origin.locate(self._composer.missing(group, name)))
        base, keys = self._base(job)
        pins = self._applicable(job, base, keys)
        pins |= flags_from_environment(base, pins)
        try:
            if job.point.origin.fault:
                raise ValueError(job.point.origin.fault)
            case = self._valid(job, pins, base)
            network = case.problem().network
            recurrent, convolves = network.recurrent, network.convolves
        except (OmegaConfBaseException, ValueError) as error:
            recurrent, convolves = OmegaConf.get_type(base.workload) is RnnSchema, False
            case = self._invalid(job, pins, job.point.origin.fault or job.point.origin.locate(_reason(error)))
            case = self._with_context(case, pins, base, recurrent)
        holding = {case.device, "recurrent" if recurrent else "feedforward", *["convolutional"] * convolves}
        return case if job.point.only <= holding else None

    def _base(self, job: Job) -> tuple[DictConfig, set[str]]:
        """The job's config before its values are set, and the keys that may be set."""
        overrides = (*job.overrides, f"workload={job.workload}", f"impl={job.impl}")
        if overrides not in self._bases:
            composed = self._composer.compose(overrides)
            # Copying Hydra's own node, or a long sweep, for every case would be most of the work.
            base = copy.deepcopy(composed)
            cast(dict[str, Any], base._content).pop("hydra")
            base.sweep = SweepSchema()
            # A built-in implementation's class cannot be overridden, since the row would be mislabelled.
            fixed = tuple(f"impl.{key}" for key in META_KEYS) if schema_fields(base.impl) else ()
            self._bases[overrides] = base, {key for key in keys_of(base) if not key.startswith(fixed)}
        return self._bases[overrides]

    def _applicable(self, job: Job, base: DictConfig, keys: set[str]) -> dict[str, Any]:
        """The pins that apply to this implementation.

        Any other option is taken to be meant for a rival. If no rival has it either, `expand` refuses it later.
        """
        if not schema_fields(base.impl):
            keys = keys | {f"impl.{PYTHON}"} | {key for key in job.added | job.point.own if key.startswith("impl.")}
        if stray := sorted(job.point.own - keys):
            raise UsageError(f"In the sweep's entry for {job.impl}, {unknown_key(stray[0], keys)}")
        self.known_keys |= keys
        return {key: value for key, value in job.pins.items() if key in keys}

    def _device(self, asked: Any, frameworks: Any) -> Device:
        """Under `device=auto`, the default device, unless the implementation runs only on the other."""
        if asked in ("cpu", "gpu"):
            return cast(Device, asked)
        devices = list(frameworks) if isinstance(frameworks, dict | DictConfig) else []
        if self._default_device in devices:
            return self._default_device
        return "gpu" if "gpu" in devices else "cpu"

    def _valid(self, job: Job, pins: dict[str, Any], base: DictConfig) -> Case:
        """Raises ValueError, or one of OmegaConf's errors, for a bad value."""
        config = copy.deepcopy(base)
        for key, value in pins.items():
            assign(config, key, value)
        check_bounds(config)
        for group in ("timing", "workload", "impl"):
            check_bounds(config[group], group + ".")
        if config.timing.cold_cache and config.timing.kind != "latency":
            raise ValueError("timing.cold_cache empties the cache before every step. Set timing.kind=latency.")
        target = OmegaConf.select(config.impl, "_target_")
        if not isinstance(target, str) or not all(target.rpartition(".")):
            raise ValueError(f"impl={job.impl} names no class. Give it a _target_ such as my_module.MyClass.")
        frameworks = resolved(config.impl).get("frameworks") or {"cpu": "numpy"}
        if not isinstance(frameworks, dict) or not set(frameworks) <= {"cpu", "gpu"}:
            raise ValueError(f"impl.frameworks={frameworks} is not valid. Write it as {{cpu: numpy, gpu: cupy}}.")
        impl = impl_choice(job.impl, config.impl, base.impl, {key.partition(".")[0] for key in _group(pins, "impl")})
        device = self._device(config.device, frameworks)
        workload = workload_choice(job.workload, config.workload)
        # Building the network finds the keys that contradict each other.
        network = build_network(workload.name, workload.values)
        return Case(
            workload=workload,
            impl=impl,
            target=target,
            framework=str(frameworks.get(device) or ""),
            variant=variant(impl, config.impl, network.recurrent),
            dtype=config.dtype,
            mode=config.mode,
            device=device,
            seed=config.seed,
            timing=Timing(**resolved(config.timing)),
            sweep=job.sweep,
            config_dirs=self._composer.config_dirs,
        )

    def _invalid(self, job: Job, pins: dict[str, Any], reason: str) -> Case:
        """An invalid case that keeps the requested values, whatever their types, so that its row shows them."""
        # Through JSON, since a record cannot hold a NaN.
        asked = json.loads(json.dumps(pins, default=str), parse_constant=str)
        workload, impl = _group(asked, "workload"), _group(asked, "impl")
        words: dict[str, Any] = {key: str(asked[key]) for key in ("dtype", "mode") if key in asked}
        kind: Any = str(asked.get("timing.kind", "latency"))
        return Case(
            workload=Choice(job.workload, workload, tuple(workload)),
            impl=Choice(job.impl, impl, tuple(impl)),
            target="",
            framework="",
            timing=Timing(kind=kind, cold_cache=asked.get("timing.cold_cache") is True),
            sweep=job.sweep,
            invalid=reason,
            config_dirs=self._composer.config_dirs,
            **words,
        )

    def _with_context(self, case: Case, pins: dict[str, Any], base: DictConfig, recurrent: bool) -> Case:
        """Complete an invalid case's shape, variant and device, so that its row reads like its rivals'."""
        shape = {key: value for key, value in as_written(base.workload).items() if not str(value).startswith("${")}
        return replace(
            case,
            workload=replace(case.workload, values=shape | dict(case.workload.values)),
            variant=variant(case.impl, base.impl, recurrent),
            device=self._device(pins.get("device", base.device), OmegaConf.select(base.impl, "frameworks")),
        )
