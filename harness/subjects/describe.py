"""Inspects a subject in the process that made it, and writes its bundle. The scheduler gets a `Description`."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import PicklingError
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from layerbench.harness.errors import UsageError, first_line
from layerbench.harness.subjects.adapters import adapter_for, adapter_of_array, loaded_adapters
from layerbench.harness.subjects.adapters.base import REAL_PARTS, SHORT_TYPES, UNNAMED, Adapter, Input
from layerbench.harness.subjects.bundle import Bundle, pickle_model
from layerbench.harness.subjects.model_files import as_model
from layerbench.harness.subjects.model_files.base import ModelFile
from layerbench.harness.subjects.model_files.example import example
from layerbench.harness.subjects.recipes import BY_PARAMETERS
from layerbench.harness.subjects.trees import leaves, map_leaves
from layerbench.impls.base import Device
from layerbench.impls.dtypes import ITEM_BYTES, DType

MAX_RIVALS = 100
MAX_DEPTH = 3
"""How far into the functions that a function calls its framework is looked for."""


@dataclass(frozen=True)
class Entry:
    """One model or function. `devices` are those that its framework could use, and `traits` are its adapter's."""

    name: str
    framework: str
    devices: list[Device]
    traits: list[str]


@dataclass(frozen=True)
class Description:
    """`entries` are in the order of the bundle's models. `inputs` has their shapes, as in `fp32[8,80] int64[8]`.

    `dtype` is the narrowest float type in the subject. `has_gpu_data` says that some array of it is on a GPU.
    With `same_parameters`, all entries and the reference name their parameters alike, so their gradients compare.
    `file_keys` are the `workload` keys of a model file's example: its free sizes, and the values that were given.
    """

    bundle: str
    name: str
    entries: list[Entry]
    reference: Entry
    is_dict: bool
    inputs: str
    input_bytes: int
    dtype: DType
    has_gpu_data: bool
    numpy_inputs: bool
    same_parameters: bool
    file_keys: dict[str, Any] = field(default_factory=dict)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _packages_used(value: Any, depth: int = MAX_DEPTH) -> Iterator[str]:
    """The top-level packages that a callable comes from, or refers to."""
    if isinstance(value, ModuleType):
        yield value.__name__.partition(".")[0]
        return
    homes = [getattr(value, "__module__", None), *(kind.__module__ for kind in type(value).__mro__)]
    yield from (tops := {home.partition(".")[0] for home in homes if isinstance(home, str)})
    parts: list[Any] = []
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        parts = [value.__self__, value.__func__]
    elif inspect.isfunction(value):
        names = list(_names_in(value.__code__))
        yield from names
        parts = [*inspect.getclosurevars(value).nonlocals.values(), *map(value.__globals__.get, names)]
    elif (
        callable(value)
        and not isinstance(value, type)
        and not any(tops & set(one.modules) for one in loaded_adapters())
    ):
        # An object of the user's own class, which only its method and what it holds can place.
        parts = [type(value).__call__, *getattr(value, "__dict__", {}).values()]
    for part in parts if depth else ():
        yield from _packages_used(part, depth - 1)


def _takes_numpy(model: Any, bundle: Bundle, given: Adapter) -> bool:
    """A function that refers only to NumPy may still be meant for the inputs' framework. Calling it tells."""

    def place(_: str, leaf: Any) -> Any:
        return given.place(leaf.values, leaf, leaf.dtype, bundle.had_gpu) if isinstance(leaf, Input) else leaf

    args, kwargs = map_leaves(place, bundle.call, "")
    try:
        return not any(given.is_array(leaf) for _, leaf in leaves(model(*args, **kwargs), "y"))
    except Exception:
        return True


def _framework(model: Any, bundle: Bundle, given: Adapter) -> Adapter:
    """That of the inputs, unless the model is plainly written in another."""
    if isinstance(model, ModelFile):
        return adapter_for(model.framework)
    packages = set(_packages_used(model))
    used = [adapter for adapter in loaded_adapters() if packages & set(adapter.modules)]
    if used and used[-1].name == "keras":
        return used[-1]
    if not used or (given in used and given.name != "numpy"):
        return given
    if used[0].name == "numpy" and used[0] is not given and not _takes_numpy(model, bundle, given):
        return given
    return used[0]


def _models(subject: Any, reference: Any) -> dict[str, Any]:
    """The entries by name, which is empty for a lone subject."""
    models = dict(subject) if isinstance(subject, Mapping) else {"": subject}
    if not 0 < len(models) <= MAX_RIVALS:
        raise UsageError(f"The dict has {len(models)} rivals. Give 1 to {MAX_RIVALS}.")
    if isinstance(subject, Mapping) and not all(isinstance(name, str) and name.strip() for name in models):
        raise UsageError('Each rival needs a name. Write the dict as {"stock": stock, "mine": mine}.')
    models = {name: as_model(model) for name, model in models.items()}
    for name, model in [*models.items(), *([("reference", reference)] if reference is not None else [])]:
        if isinstance(model, type) and inspect.isfunction(model.__call__):
            raise UsageError(f"{name or 'The subject'} is a class. Give an instance, as in {model.__name__}(...).")
        if not callable(model) and not isinstance(model, ModelFile):
            what = f"{name or 'The subject'} is a {type(model).__name__}, which cannot be called."
            raise UsageError(f"{what} Give the model or the function itself, and its inputs after it.")
    return models


def _pickled(name: str, model: Any) -> tuple[bytes, list[Any]]:
    try:
        return pickle_model(model)
    except UsageError:
        raise
    except Exception as error:
        cause = f"{name or 'The subject'} cannot be sent to a worker process ({first_line(error)})."
        raise UsageError(f"{cause} Define what it cannot pickle in a module, and import it from there.") from error


def _shapes(inputs: Sequence[Input]) -> str:
    texts = [f"{SHORT_TYPES.get(one.dtype, one.dtype)}[{','.join(map(str, one.values.shape))}]" for one in inputs]
    return " ".join(texts if len(texts) <= 4 else [*texts[:2], f"+{len(texts) - 3}", texts[-1]])


def _name(model: Any) -> str:
    return (
        Path(model.path).name
        if isinstance(model, ModelFile)
        else getattr(model, "__name__", type(model).__name__).strip("<>")
    )


def _traits(model: Any, adapter: Adapter, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
    return (
        adapter.traits(model)
        | adapter.traits_in_use(model, args, kwargs)
        | (model.traits if isinstance(model, ModelFile) else set())
    )


def describe(
    subject: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Any,
    path: Path,
    pins: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Description:
    """Write the bundle to `path`. Raises UsageError for a subject that cannot be raced.

    If all the models are files, what the example lacks is made from the first's inputs, its `pins` and the `seed`.
    """
    if isinstance(reference, str) and isinstance(subject, Mapping) and reference in subject:
        raise UsageError(f"reference is the name {reference!r}. Give that rival itself, or put it first in the dict.")
    models = _models(subject, reference := as_model(reference))
    if not isinstance(kwargs, Mapping):
        raise UsageError(f'The keyword inputs are a {type(kwargs).__name__}. Give a dict, as in {{"mask": mask}}.')
    first, file_keys = next(iter(models.values())), dict[str, Any]()
    if all(isinstance(model, ModelFile) for model in models.values()):
        (args, file_keys), kwargs = example(first, args, kwargs, pins or {}, seed), {}
    elif pins:
        raise UsageError(f"workload.{next(iter(pins))} does not apply to your own model or function. Leave it out.")
    everything = [*models.items(), ("reference", first if reference is None else reference)]
    pickled = [_pickled(name, model) for name, model in everything[: len(models) + (reference is not None)]]
    call = (tuple(args), dict(kwargs))
    given = [leaf for _, leaf in leaves(call, "")]
    arrays = [
        (adapter, one)
        for one in (*given, *(a for _, own in pickled for a in own))
        if (adapter := adapter_of_array(one))
    ]
    had_gpu, inputs = any(adapter.on_gpu(array) for adapter, array in arrays), dict[str, Input]()
    by_identity, as_passed = dict[int, Input](), list[Input]()

    def to_input(name: str, leaf: Any) -> Any:
        if not (adapter := adapter_of_array(leaf)) or not adapter.is_dense(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc":
            raise UsageError(f"The input {name} holds {leaf.dtype}. Give arrays of numbers or booleans.")
        # An array that is passed twice stays one: attention has a faster path for `query is key`.
        if id(leaf) not in by_identity:
            on_host = had_gpu and adapter.name == "torch" and not adapter.on_gpu(leaf)
            while name in inputs:  # As with the keys 1 and "1".
                name += "_"
            by_identity[id(leaf)] = inputs[name] = replace(adapter.as_input(leaf), stays_on_host=on_host)
        as_passed.append(by_identity[id(leaf)])
        return as_passed[-1]

    call = map_leaves(to_input, call[0], "x"), map_leaves(to_input, call[1], "x")
    if not inputs:
        raise UsageError(
            "No input is an array of a framework's plain, dense class, or a tuple, a list, a dict or a dataclass of "
            "those. Give example inputs after the subject, as in race(model, x). If it takes any other object, race a "
            "module or a function that builds that."
        )
    # A lone reference is the first model again, and the pickle holds those bytes once.
    pickled += [pickled[0]] * (reference is None)
    bundle = Bundle(call, inputs, [one for one, _ in pickled], had_gpu)
    try:
        bundle.write(path)
    except (TypeError, PicklingError) as error:
        raise UsageError(
            f"The inputs cannot be sent to a worker process ({first_line(error)}). Give plain values."
        ) from error

    adapters = [_framework(model, bundle, arrays[0][0]) for _, model in everything]
    parameters = [
        adapter.parameters(model, held)
        for (_, model), (_, held), adapter in zip(everything, pickled, adapters, strict=True)
    ]
    # Parameters that have only numbers match only if they are the same objects.
    names = {frozenset((name, name.startswith(UNNAMED) and id(one)) for name, one in own.items()) for own in parameters}
    trained = len(names) == 1 and any(getattr(one, "requires_grad", True) for one in parameters[-1].values())
    shared = {BY_PARAMETERS} if trained else set()
    *entries, trusted = (
        Entry(
            name or adapter.name,
            adapter.name,
            list(adapter.devices()),
            sorted(_traits(model, adapter, args, kwargs) | shared),
        )
        for (name, model), adapter in zip(everything, adapters, strict=True)
    )
    stated = [getattr(array.dtype, "name", str(array.dtype).removeprefix("torch.")) for _, array in arrays]
    types = [SHORT_TYPES.get(REAL_PARTS.get(name, name)) for name in stated]
    for (_, model), adapter in zip(everything[:-1], adapters, strict=False):
        types.append(model.dtype if isinstance(model, ModelFile) else adapter.own_dtype(model))
    return Description(
        bundle=str(path),
        name="rivals" if isinstance(subject, Mapping) else _name(first),
        entries=entries,
        reference=trusted,
        is_dict=isinstance(subject, Mapping),
        inputs=_shapes(as_passed),
        input_bytes=sum(one.values.nbytes for one in inputs.values()),
        dtype=min(filter(None, types), key=ITEM_BYTES.__getitem__, default="fp32"),
        has_gpu_data=had_gpu,
        numpy_inputs=arrays[0][0].name == "numpy",
        same_parameters=len(names) == 1,
        file_keys=file_keys,
    )
