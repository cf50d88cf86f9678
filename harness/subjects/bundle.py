"""The temporary file in which a subject and its example inputs reach the workers.

It is a pickle, so only the run that wrote it ever reads it: no record names it, and it is deleted when the run ends.
"""

import io
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import cloudpickle

from layerbench.harness.subjects.adapters import adapter_for, adapter_of_array, loaded_adapters
from layerbench.harness.subjects.adapters.base import Input
from layerbench.impls.base import Device


@dataclass(frozen=True)
class Bundle:
    """`call` is the arguments and the keywords, with an `Input` in place of each array, and `inputs` those by name.

    `models` are pickled one by one, so that a worker imports only its own model's framework. The last is the reference.
    `had_gpu` says that the user put some array on a GPU, and so meant the others to be on the host.
    """

    call: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: dict[str, Input]
    models: list[bytes]
    had_gpu: bool

    def write(self, path: Path) -> None:
        with _by_value_where_needed(), path.open("wb") as file:
            (pickler := _BundlePickler(file)).dump(self)
            # A pickle of its own, since only now is it known which classes the inputs have.
            _BundlePickler(file).dump(_registered(b"", pickler.classes))

    def model(self, index: int, device: Device, dtype: str | None, kept: Sequence[type] = ()) -> tuple[Any, list[Any]]:
        """A fresh copy on the device, and the arrays in it. Float arrays are cast to `dtype` if one is given.

        `kept` are the classes that were left out of its pickle.
        """
        detached, content = pickle.loads(self.models[index])

        def to_gpu(was_on_gpu: bool) -> bool:
            return device == "gpu" and (was_on_gpu or not self.had_gpu)

        arrays = [adapter_for(framework).restore(one, to_gpu, dtype) for framework, one in detached]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> Any:
                return arrays[position] if position >= 0 else kept[~position]

        return Unpickler(io.BytesIO(content)).load()[-1], arrays


class _NotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Lists the classes that it meets."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes.append(value)
        return super().reducer_override(value)


class _BundlePickler(_NotingPickler):
    def reducer_override(self, value: Any) -> Any:
        """A named tuple goes round its constructor, which may refuse an `Input` in the place of an array."""
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make, (tuple(value),)
        if (adapter := adapter_of_array(value)) and (reduced := adapter.reduce(value)) is not NotImplemented:
            return reduced
        return super().reducer_override(value)


def _registered(content: bytes, classes: list[type]) -> list[Any]:
    return [one for adapter in loaded_adapters() for one in adapter.registered(content, classes)]


def read_bundle(path: str) -> Bundle:
    with Path(path).open("rb") as file:
        bundle: Bundle = pickle.load(file)
        pickle.load(file)  # Loading it registers the inputs' classes.
    return bundle


class _Pickler(_NotingPickler):
    """Sets the model's arrays aside, so that each worker can place them on its own device and in its own type."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._adapters, self._positions = loaded_adapters(), dict[int, int]()
        self.detached: list[tuple[str, Any]] = []
        self.arrays: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self._positions:
            return self._positions[id(value)]
        for adapter in self._adapters:
            if (detached := adapter.detach(value)) is not None:
                self._positions[id(value)] = len(self.arrays)
                self.arrays.append(value)
                self.detached.append((adapter.name, detached))
                return self._positions[id(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        for adapter in self._adapters:
            if (reduced := adapter.reduce(value)) is not NotImplemented:
                return reduced
        # cloudpickle takes only plain modules, and `torch.backends.cudnn` is of a class of its own.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


@contextmanager
def _by_value_where_needed() -> Iterator[None]:
    """A worker cannot import a module that was loaded from a path, as pytest may load a test's."""
    tops = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
    lost = {top for top in tops if not any(finder.find_spec(top, None) for finder in sys.meta_path)}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in lost and vars(module).get("__name__") == name and vars(module).get("__file__")
    ]
    modules = [one for one in modules if one.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def pickle_model(model: Any) -> tuple[bytes, list[Any]]:
    """What `Bundle.models` holds, and the arrays that were found in the model."""

    def dump(*parts: Any) -> tuple[bytes, _Pickler]:
        (pickler := _Pickler(file := io.BytesIO())).dump(parts)
        return file.getvalue(), pickler

    with _by_value_where_needed():
        content, pickler = dump(model)
        if registered := _registered(content, pickler.classes):
            content, pickler = dump(*registered, model)
    return pickle.dumps((pickler.detached, content)), pickler.arrays


class _LocalPickler(_Pickler):
    """Leaves classes out. Loaded in the process that it came from, a script's class would have its methods replaced."""

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, type):
            return super().persistent_id(value)
        self.classes.append(value)
        return -len(self.classes)


def placed_copy(model: Any, device: Device, dtype: str | None, had_gpu: bool) -> Any:
    """The model as a worker has it, with the tensors that it refers to moved and cast. Itself if it has none."""
    with _by_value_where_needed():
        (pickler := _LocalPickler(file := io.BytesIO())).dump((model,))
    if not pickler.arrays:
        return model
    content = pickle.dumps((pickler.detached, file.getvalue()))
    return Bundle(((), {}), {}, [content], had_gpu).model(0, device, dtype, pickler.classes)[0]
