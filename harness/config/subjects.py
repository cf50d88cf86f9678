"""From a user's subjects to their cases. The keys go through `expand`, as those of any run do."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerbench.harness.config.compose import composer_for
from layerbench.harness.config.expand import RunPlan, expand
from layerbench.harness.config.file_workload import is_ours_to_run
from layerbench.harness.config.overrides import MAX_CASES, Axis, parse, too_many_cases
from layerbench.harness.device import nvml
from layerbench.harness.errors import UsageError, suggest
from layerbench.harness.records.case import Case, Choice
from layerbench.harness.subjects.describe import Description, Entry
from layerbench.harness.subjects.model_files import KERAS_FILES, MODEL_FILES, PT_FILES, refuse_pickle
from layerbench.harness.subjects.recipes import AS_GIVEN, Recipe, cookbook, spelled
from layerbench.harness.subjects.work import SUBJECT, Source
from layerbench.harness.subjects.workload_file import Unbuilt, build_subjects
from layerbench.impls.base import Device

TARGET = "layerbench.harness.subjects.runner.Subject"
STAND_IN = ("workload=dense", "impl=jax")
"""Hydra composes and checks the other keys around these, which each case then replaces."""


def names_a_file(argument: str) -> bool:
    """Whether an argument of `layerbench run` is a file of subjects, and not KEY=VALUE."""
    path = Path(argument.partition("::")[0])
    return path.suffix in (".py", *MODEL_FILES, *PT_FILES) and ("=" not in argument or path.is_file())


def _axes(overrides: Sequence[str]) -> dict[str, Axis]:
    composer = composer_for(())
    return {axis.key: axis for axis in (parse(composer, text) for text in overrides)}


def _device(entry: Entry, asked: Device | None, prefers_gpu: bool) -> Device:
    """A framework with one device takes that, so NumPy can be a rival of a GPU's kernel."""
    if entry.framework in ("numpy", "cupy"):
        return entry.devices[0]
    return asked or ("gpu" if prefers_gpu and "gpu" in entry.devices and nvml.gpu_name() else "cpu")


def _variants(found: Description, as_given: Recipe, asked: Sequence[str] | None) -> list[str]:
    if asked is None:
        return [AS_GIVEN] if found.is_dict else as_given.book.variants(as_given)
    return list(dict.fromkeys(one for text in asked if (one := spelled(text, as_given.framework)))) or [AS_GIVEN]


def _check_variants(found: Description, variants: Sequence[str]) -> None:
    frameworks = {entry.framework for entry in found.entries}
    known = {word for framework in frameworks for word in cookbook(framework).words}
    for text in variants:
        if not isinstance(text, str) or not any(spelled(text, framework) for framework in frameworks):
            word = next((word for word in str(text).split("+") if word not in known), str(text))
            advice = suggest(word, known) if known else "It runs only as it is given, so leave variants out."
            raise UsageError(f"{text} is not a variant of {found.name}. {advice}")


def _cases(
    found: Description,
    template: Case,
    asked: Device | None,
    prefers_gpu: bool,
    variants: Sequence[str] | None,
    origin: str,
) -> Iterator[Case]:
    def recipe(entry: Entry, variant: str, device: Device | None) -> Recipe:
        device = _device(entry, device or cookbook(entry.framework).only_device(variant), prefers_gpu)
        traits = [*entry.traits, *["moved"] * (device == "gpu" and not found.has_gpu_data)]
        return Recipe(entry.framework, variant, traits, found.dtype, template.dtype, template.mode, device)

    reference = recipe(found.reference, AS_GIVEN, "cpu" if "reference_on_cpu" in found.reference.traits else asked)
    for index, entry in enumerate(found.entries):
        for variant in _variants(found, recipe(entry, AS_GIVEN, asked), variants):
            own = recipe(entry, variant, asked)
            case = replace(template, framework=own.book.worker(own), device=own.device, target=TARGET)
            source = Source(origin, found.bundle, index, own, reference, found.same_parameters, found.input_bytes)
            impl = Choice(entry.name, {"variant": variant}, ("variant",) if variant else ())
            yield replace(case, impl=impl, variant=variant, source=source)


def subject_plan(
    found: Description,
    workload: Mapping[str, Any],
    overrides: Sequence[str],
    variants: Sequence[str] | None,
    origin: str = "",
) -> RunPlan:
    """Every shard's cases. `workload` is what their identity holds of the subject, and `origin` is as in `Source`.

    Under `device=auto`, a file's subject runs on the GPU if there is one. That of `race` runs where its data is, or
    on the GPU if only NumPy holds that and so it is nowhere yet.
    """
    axes = _axes(overrides)
    if foreign := [
        key for key in axes if key.partition(".")[0].partition("/")[0] in ("workload", "impl", "sweep", "hydra")
    ]:
        raise UsageError(f"{foreign[0]} does not apply to your own model or function. Leave it out.")
    _check_variants(found, variants or ())
    devices = axes.pop("device", Axis("device", ["auto"])).values
    prefers_gpu = bool(origin) or found.has_gpu_data or found.numpy_inputs
    cases: dict[str, Case] = {}
    for device in devices:
        keys = [text for text in overrides if text.lstrip("+").partition("=")[0] not in ("device", "shard", "shards")]
        plan = expand([*STAND_IN, f"dtype={found.dtype}", *keys, f"device={device}"], multirun=True)
        for template in plan.cases:
            if template.invalid or template.mode == "train_step":
                raise UsageError(template.invalid or "A subject has no loss to train on. Use mode=forward_backward.")
            template = replace(template, workload=Choice(SUBJECT, dict(workload), tuple(workload)))
            asked = None if device == "auto" else template.device
            for case in _cases(found, template, asked, prefers_gpu, variants, origin):
                cases.setdefault(case.identity, case)
    return replace(plan, cases=list(cases.values()))


def as_network(argument: str, overrides: Sequence[str]) -> list[str] | None:
    """The keys that race our own implementations on a Keras file. None if it is a subject, for Keras itself to run.

    It is that if our reader refuses it, unless `impl` names one of ours, and also on request, with `impl=keras`.
    """
    if Path(argument).suffix not in KERAS_FILES:
        return None
    given = dict(text.lstrip("+").partition("=")[::2] for text in overrides)
    if given.get("impl") == "keras" or "impl.variant" in given:
        return None
    ours = "impl" in given or "workload.weights" in given or is_ours_to_run(argument)
    return [f"workload.path={argument}", *overrides] if ours else None


def file_plan(
    argument: str,
    overrides: Sequence[str],
    multirun: bool,
    folder: Path,
    as_given: bool = False,
    unbuilt: list[Unbuilt] | None = None,
) -> RunPlan:
    """The plan of `layerbench run FILE[::WORKLOAD]`. Its bundles go to `folder`, which must outlast the run.

    With `as_given`, a subject gets only the variants that are named. `unbuilt` is as for `build_subjects`.
    """
    file, _, only = argument.partition("::")
    if Path(file).suffix in PT_FILES:
        raise refuse_pickle(Path(file))
    if not Path(file).is_file():
        raise UsageError(f"{file} is not a file. Check the path.")
    axes = _axes(overrides)
    if not multirun and (swept := [key for key, axis in axes.items() if len(axis.values) > 1]):
        raise UsageError(f"{swept[0]} has several values. Add -m to sweep over them.")
    pins = {key.removeprefix("workload."): axis.values for key, axis in axes.items() if key.startswith("workload.")}
    variants = axes["impl.variant"].values if "impl.variant" in axes else None
    rivals = set(map(str, axes["impl"].values)) if "impl" in axes else None
    own = {"impl", "impl.variant", *(f"workload.{key}" for key in pins)}
    keys = [text for text in overrides if text.lstrip("+").partition("=")[0] not in own]
    whole = expand(
        [*STAND_IN, *(text for text in keys if not text.startswith(("workload", "impl", "sweep")))], multirun=True
    )

    if is_script := Path(file).suffix == ".py":
        # Workers inherit this, and find the modules beside the file as a script's imports do. Beside a model file,
        # they could be someone else's.
        sys.path.insert(0, str(Path(file).resolve().parent))
    seed = axes["seed"].values[0] if "seed" in axes else 0
    cases: list[Case] = []
    for built in build_subjects(file, only, pins, seed, folder, unbuilt):
        declared = [f"{key}={','.join(map(str, values))}" for key, values in built.keys.items()]
        workload, origin = (
            {SUBJECT: built.function, **built.arguments},
            f"{file}::{built.function}" if is_script else file,
        )
        named = variants or built.variants or ([] if as_given else None)
        cases += subject_plan(built.description, workload, [*declared, *keys], named, origin).cases
        if len(cases) > MAX_CASES:
            raise too_many_cases()
    if rivals and (unknown := sorted(rivals - (known := {case.impl.name for case in cases}))):
        raise UsageError(f"{file} has no rival {unknown[0]}. {suggest(unknown[0], known)}")
    return replace(whole, cases=[case for case in cases if not rivals or case.impl.name in rivals]).part(whole.shard)
