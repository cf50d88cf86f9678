"""From one point of a sweep to its case."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerbench.harness.case import META_KEYS, Case, Choice, Timing
from layerbench.harness.compose import Composer, first_line, suggest
from layerbench.harness.sweeps import ONLY, Point
from layerbench.harness.validate import assign, keys_of, out_of_bounds, schema_fields
from layerbench.impls.base import Device

GROUPS = ("workload", "impl")


def _plain(node: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))


def _choice(name: str, node: DictConfig, values: dict[str, Any]) -> Choice:
    fields = schema_fields(node)

    def is_default(key: str) -> bool:
        if key not in fields or key in META_KEYS:
            return False
        default = fields[key].default
        follows = isinstance(default, str) and default.startswith("${.")
        return bool(values[key] == (values[str(default)[3:-1]] if follows else default))

    return Choice(name, values, tuple(key for key in values if not is_default(key)))


def _variant(impl: Choice, node: DictConfig) -> str:
    """The options that matter: every one that picks among names, and any other that is not at its default."""
    named = {key for key, field in schema_fields(node).items() if "choices" in field.metadata}
    words = []
    for key, value in impl.values.items():
        if key == "_target_":
            words.append(str(value).rpartition(".")[2])
        elif key in named:
            words.append(value)
        elif key in impl.changed and key not in META_KEYS and value is not False and value is not None:
            words.append(key if value is True else f"{key}{value}" if isinstance(value, int) else f"{key}={value}")
    return "+".join(words)


class Resolver:
    """Builds the cases of one run, and keeps track of which keys its configs had."""

    def __init__(self, composer: Composer, config_dirs: tuple[str, ...], default_device: Device) -> None:
        self._composer, self._config_dirs, self._default_device = composer, config_dirs, default_device
        self._bases: dict[tuple[str, ...], tuple[DictConfig, set[str]]] = {}
        self.known_keys: set[str] = set()

    def resolve(self, groups: Sequence[str], sweep: str, point: Point, added: Collection[str]) -> Case | None:
        """`groups` are Hydra overrides, and `added` the keys given with `+`. None if `only` rules the point out."""
        names = {group: str(point[group]) for group in GROUPS}
        pins = {key: value for key, value in point.items() if key not in (*GROUPS, ONLY)}
        for group, name in names.items():
            options = [option for option in self._composer.options(group) if option != "race"]
            if name not in options:
                return self._invalid(names, pins, sweep, f"{group}={name} does not exist. {suggest(name, options)}")
        base, keys = self._base((*groups, *(f"{group}={name}" for group, name in names.items())))
        self.known_keys |= keys
        # An option that this implementation lacks is meant for a rival. A key that none has is refused later.
        open_ended = not schema_fields(base.impl)
        extra = {key for key in pins if open_ended and key in added and key.startswith("impl.")}
        self.known_keys |= extra
        pins = {key: value for key, value in pins.items() if key in keys or key in extra}
        config = copy.deepcopy(base)
        try:
            problems = [assign(config, key, value) for key, value in pins.items()]
            nodes = {"": config, "timing.": config.timing, "workload.": config.workload, "impl.": config.impl}
            problems += [out_of_bounds(node, prefix) for prefix, node in nodes.items()]
            if reason := next(filter(None, problems), None):
                raise ValueError(reason)
            case = self._case(names, config, pins, sweep)
            case.problem()
        except OmegaConfBaseException as error:
            return self._invalid(names, pins, sweep, f"{error.full_key}: {first_line(error)}. Set it to a plain value.")
        except ValueError as error:
            return self._invalid(names, pins, sweep, str(error), base) if self._wanted(point, base) else None
        return case if point.get(ONLY, case.device) == case.device else None

    def _base(self, overrides: tuple[str, ...]) -> tuple[DictConfig, set[str]]:
        if overrides not in self._bases:
            composed = self._composer.compose(overrides)
            base = copy.deepcopy(composed)
            # Copying Hydra's own node, or a long sweep, for every case would be most of the work.
            base._content.pop("hydra")  # type: ignore[union-attr]
            base.sweep = type(OmegaConf.to_object(composed.sweep))()
            self._bases[overrides] = base, set(keys_of(base))
        return self._bases[overrides]

    def _device(self, asked: Any, impl: DictConfig) -> Device:
        if asked in ("cpu", "gpu"):
            return cast(Device, asked)
        devices = list(impl.get("frameworks") or ["cpu"])
        return self._default_device if self._default_device in devices else "gpu" if "gpu" in devices else "cpu"

    def _wanted(self, point: Point, base: DictConfig) -> bool:
        return ONLY not in point or bool(point[ONLY] == self._device(point.get("device"), base.impl))

    def _case(self, names: dict[str, str], config: DictConfig, pins: Point, sweep: str) -> Case:
        values = _plain(config.impl)
        target, frameworks = values.get("_target_"), values.get("frameworks") or {"cpu": "numpy"}
        if not isinstance(target, str) or "." not in target:
            raise ValueError(f"impl={names['impl']} names no class. Give it a _target_ such as my_module.MyClass.")
        if not isinstance(frameworks, dict) or not set(frameworks) <= {"cpu", "gpu"}:
            raise ValueError(f"impl.frameworks={frameworks} is not valid. Write it as {{cpu: numpy, gpu: cupy}}.")
        asked = {key.split(".")[1] for key in pins if key.startswith("impl.")}
        values = {key: value for key, value in values.items() if key not in META_KEYS or key in asked}
        impl = _choice(names["impl"], config.impl, json.loads(json.dumps(values, allow_nan=False, default=str)))
        device = self._device(config.device, config.impl)
        return Case(
            workload=_choice(names["workload"], config.workload, _plain(config.workload)),
            impl=impl,
            target=target,
            framework=str(frameworks.get(device, "")),
            variant=_variant(impl, config.impl),
            dtype=config.dtype,
            mode=config.mode,
            device=device,
            seed=config.seed,
            timing=Timing(**_plain(config.timing)),
            sweep=sweep,
            config_dirs=self._config_dirs,
        )

    def _invalid(
        self, names: dict[str, str], pins: Point, sweep: str, reason: str, base: DictConfig | None = None
    ) -> Case:
        """A row that shows what was asked for, whatever its types."""
        # Through JSON, since a record cannot hold a NaN.
        asked = json.loads(json.dumps(pins, default=str), parse_constant=str)

        def choice(group: str) -> Choice:
            values = {key.partition(".")[2]: value for key, value in asked.items() if key.startswith(group + ".")}
            defaults = _plain(base.workload) if base is not None and group == "workload" else {}
            return Choice(names[group], defaults | values, tuple(values))

        impl = choice("impl")
        case = Case(choice("workload"), impl, "", "", sweep=sweep, invalid=reason, config_dirs=self._config_dirs)
        if base is not None:
            variant = _variant(
                replace(impl, values={k: str(v) if v is not True else v for k, v in impl.values.items()}), base.impl
            )
            case = replace(case, device=self._device(asked.get("device"), base.impl), variant=variant)
        given: dict[str, Any] = {key: str(asked[key]) for key in ("dtype", "mode") if key in asked}
        return replace(case, **given, timing=Timing(kind=asked.get("timing.kind", "latency")))
