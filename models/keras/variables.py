"""Finds each layer's variables in each kind of weights file, and brings older layouts to that of Keras 2."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Shape
from layerbench.models import text_weights
from layerbench.models.keras.errors import Refusal, shown
from layerbench.models.keras.hdf5 import Hdf5
from layerbench.models.keras.node import Node

OWN_WEIGHTS = "Give the weights that were saved with this architecture."
STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
"""The variables that are never trainable."""
ROLES = ("kernel", "bias", "gamma", "beta", "embeddings", *STATISTICS)
KERAS_1_GATES = {"ifco": "icfo", "zrh": "zrh"}
"""The order in which Keras 1 lists the gates, each with three arrays of its own."""


@dataclass
class Variables:
    """What one layer needs, by Keras's names and in its order. `gates` has a letter for each gate of an RNN."""

    node: Node
    label: str
    shapes: Mapping[str, Shape]
    gates: str = ""
    arrays: dict[str, HostArray] = field(default_factory=dict)

    def mismatch(self, what: str) -> Refusal:
        return self.node.refusal(what, OWN_WEIGHTS)

    def keep(self, arrays: Mapping[str, HostArray]) -> None:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise self.node.refusal(f"has NaN or infinity in its {name}", "Use weights saved before that arose.")
        self.arrays.update(arrays)


class Store(ABC):
    backend: str | None = None

    @abstractmethod
    def fill(self, wanted: Sequence[Variables]) -> None:
        """Reads every variable, or refuses. Weights that are left over belong to another model, and are refused too."""


def hdf5_store(file: Hdf5) -> Store | None:
    for root in ("model_weights", ""):
        if (not root or file.has(root)) and (layers := file.names(root, "layer_names")) is not None:
            return NamedStore(file, root, layers)
    numbered = file.has("vars") or file.has("layers") or any("/vars/" in path for path in file.datasets)
    return NumberedStore(file) if numbered else None


def _left_over(label: str, name: str) -> Refusal:
    return Refusal(f"{label} has weights for {shown(name)}, which the architecture lacks. {OWN_WEIGHTS}")


class TextStore(Store):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fill(self, wanted: Sequence[Variables]) -> None:
        shapes = [{name: shape for name, shape in one.shapes.items() if name != "count"} for one in wanted]
        layers = [(one.label, own) for one, own in zip(wanted, shapes, strict=True)]
        for one, arrays in zip(wanted, text_weights.read(self._folder, layers), strict=True):
            one.keep(arrays)


class NumberedStore(Store):
    """`.keras` and `.weights.h5`: a group for each layer, named by class and counter, with numbered arrays."""

    def __init__(self, file: Hdf5) -> None:
        self._file = file

    def fill(self, wanted: Sequence[Variables]) -> None:
        groups: dict[str, dict[str, str]] = {}
        for path in self._file.datasets:
            # Keras 2.13 has another name for the layers, and Keras 2 on Windows joins names with backslashes.
            plain = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
            group, _, number = plain.rpartition("/vars/")
            if group.startswith("layers/") and "generator" not in group:
                groups.setdefault(group, {})[number] = path
        for one in wanted:
            found = groups.pop(one.node.place.path, {})
            if set(found) != set(numbers := [str(index) for index in range(len(one.shapes))]):
                raise one.mismatch(f"needs {len(numbers)} arrays, and {self._file.label} has {len(found)}")
            one.keep(_read(self._file, one, [found[number] for number in numbers]))
        if groups:
            raise _left_over(self._file.label, min(groups))


class NamedStore(Store):
    """`.h5`: a group for each outermost layer, which lists its arrays with the trainable ones first."""

    def __init__(self, file: Hdf5, root: str, layers: list[str]) -> None:
        self._file, self._root = file, root
        listed = {layer: file.names(f"{root}/{layer}", "weight_names") for layer in layers}
        self._names = {layer: names for layer, names in listed.items() if names}
        self.backend = file.text(root, "backend") or file.text("", "backend")
        if self.backend is None:
            # Keras 1 records no backend, but TensorFlow ends each name with :0, and Theano adds nothing.
            names = [name for names in self._names.values() for name in names]
            if any(name.endswith(":0") for name in names):
                self.backend = "tensorflow"
            elif any(name.endswith("_W") for name in names):
                self.backend = "theano"

    def fill(self, wanted: Sequence[Variables]) -> None:
        owners: dict[str, list[Variables]] = {}
        for one in wanted:
            owners.setdefault(one.node.place.owner, []).append(one)
        # Keras itself goes by order: a model that is built again in one session gets other names.
        groups = list(owners if owners.keys() == self._names.keys() else self._names)
        if len(groups) > len(owners):
            raise _left_over(self._file.label, next(name for name in groups if name not in owners))
        if len(groups) < len(owners):
            missing = next(name for name in owners if name not in groups)
            raise owners[missing][0].mismatch(f"has no weights in {self._file.label}")
        for group, members in zip(groups, owners.values(), strict=True):
            for one, names in zip(members, self._share(self._names[group], members), strict=True):
                arrays = _read(self._file, one, [f"{self._root}/{group}/{name}" for name in names])
                one.keep(self._unflipped(one, arrays))

    def _unflipped(self, one: Variables, arrays: dict[str, HostArray]) -> dict[str, HostArray]:
        """Theano convolves where the others correlate."""
        if one.node.kind in ("Conv1D", "Conv2D") and max((kernel := arrays["kernel"]).shape[:-2]) > 1:
            if self.backend == "theano":
                return arrays | {"kernel": np.flip(kernel, tuple(range(kernel.ndim - 2))).copy()}
            if self.backend is None and (self._file.text("", "keras_version") or "1").startswith("1"):
                raise one.node.refusal(
                    "may come from Theano, which flips kernels, and the file does not tell",
                    "Load it with the backend that trained it, and save it with Keras 2.",
                )
        return arrays

    def _share(self, names: list[str], members: list[Variables]) -> list[list[str]]:
        """Each member's names, among those of the layer or model that holds them all."""
        roles = [list(one.shapes) for one in members]
        if sum(map(len, roles)) != len(names):
            apart = [len(one.gates) if one.node.get("consume_less", None) != "gpu" else 0 for one in members]
            roles = [own * max(gates, 1) for own, gates in zip(roles, apart, strict=True)]
        if sum(map(len, roles)) != len(names):
            needed = sum(len(one.shapes) for one in members)
            raise members[0].mismatch(f"needs {needed} arrays, and {self._file.label} has {len(names)}")
        # Inside a nested model the order depends on what was frozen, and on the version. Names are surer, if all fit.
        shares = [[name for name in names if one.label in name.split("/")[:-1]] for one in members]
        if list(map(len, shares)) != list(map(len, roles)) or len(set().union(*shares)) != len(names):
            shares = [[""] * len(own) for own in roles]
            slots = [
                (one.node.frozen or role in STATISTICS, member, index)
                for member, (one, own) in enumerate(zip(members, roles, strict=True))
                for index, role in enumerate(own)
            ]
            for name, (_, member, index) in zip(names, sorted(slots), strict=True):
                shares[member][index] = name
        for one, share, own in zip(members, shares, roles, strict=True):
            for name, role in zip(share, own, strict=True):
                stated = re.sub(r"(_\d+)*(:\d+)?$", "", name.rpartition("/")[2])
                if stated in ROLES and not role.endswith(stated):
                    raise one.mismatch(f"needs its {role} where {self._file.label} has {shown(name)}")
        return shares


def _read(file: Hdf5, one: Variables, paths: list[str]) -> dict[str, HostArray]:
    """Each shape is checked before its array is read, so that a file cannot ask for more memory than the model."""
    shapes, gates = dict(one.shapes), len(one.gates)
    if len(paths) > len(shapes):
        narrow = {name: (*shape[:-1], shape[-1] // gates) for name, shape in shapes.items()}
        starts = [KERAS_1_GATES[one.gates].index(gate) * len(shapes) for gate in one.gates]
        each = [_checked(file, one, narrow, paths[start : start + len(shapes)]) for start in starts]
        return {name: np.concatenate([arrays[name] for arrays in each], axis=-1) for name in shapes}
    if gates > 1 and "bias" in shapes and file.shape(paths[2]) == (doubled := (2 * shapes["bias"][-1],)):
        if one.gates == "zrh" and len(shapes["bias"]) == 1:
            raise one.mismatch("has reset_after=False, and its weights are a CuDNNGRU's")
        return _from_cudnn(_checked(file, one, shapes | {"bias": doubled}, paths), gates)
    if one.node.kind == "Conv1D" and len(stored := file.shape(paths[0])) == 4:
        # Keras 1 keeps the kernel as an image's, and before 1.1 with the filters first.
        taps, channels, filters = shapes["kernel"]
        early = stored == (filters, channels, taps, 1)
        arrays = _checked(file, one, shapes | {"kernel": stored if early else (taps, 1, channels, filters)}, paths)
        return arrays | {"kernel": arrays["kernel"][..., 0].T if early else arrays["kernel"][:, 0]}
    return _checked(file, one, shapes, paths)


def _checked(file: Hdf5, one: Variables, shapes: Mapping[str, Shape], paths: list[str]) -> dict[str, HostArray]:
    arrays = {}
    for (name, shape), path in zip(shapes.items(), paths, strict=True):
        if (stored := file.shape(path)) != shape:
            raise one.mismatch(f"needs a {name} of shape {shape}, and {file.label} has {stored}")
        # Normalization's count of samples is an integer, which inference does not use.
        if name != "count":
            arrays[name] = file.array(path)
    return arrays


def _from_cudnn(arrays: Mapping[str, HostArray], gates: int) -> dict[str, HostArray]:
    """Each gate's matrix lies in memory as (outputs, inputs), whatever its shape says, and there are two biases."""
    plain = {
        name: np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(arrays[name], gates)])
        for name in ("kernel", "recurrent_kernel")
    }
    biases = arrays["bias"].reshape(2, -1)
    return plain | {"bias": biases if gates == 3 else biases.sum(axis=0)}
