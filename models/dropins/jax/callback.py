"""Launching our kernels from inside an XLA program, on XLA's stream and buffers, through `buffer_callback`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.buffer_callback import buffer_callback

from layerbench.impls.dtypes import DType
from layerbench.impls.engine.op import Layout
from layerbench.impls.layers import RNN
from layerbench.impls.notes import Note
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.cublas import WORKSPACE_BYTES
from layerbench.models.dropins.device import Device, needing_cupy
from layerbench.models.dropins.jax.operands import Operands, Outputs
from layerbench.models.dropins.runner import ALIGNMENT, Addresses, Runner


class Platform:
    """All that is particular to XLA on an NVIDIA GPU. The tests put the CPU and the emulator in its place."""

    name = "cuda"
    workspace_bytes = WORKSPACE_BYTES

    def refusal(self) -> Note | None:
        if jax.default_backend() != "gpu":
            return Note("device", "JAX is not running on a GPU.")
        if jax.device_count() > 1:
            advice = "Set CUDA_VISIBLE_DEVICES to one GPU."
            return Note("device", "JAX has several devices, and our kernels cannot be sharded.", advice)
        return None

    def device(self) -> Any:
        return jax.devices(self.name)[0]

    def open(self, dtype: DType) -> Device:
        with needing_cupy():
            from layerbench.models.dropins.gpu import open_gpu
        return open_gpu(self.device().local_hardware_id, dtype)

    def stream(self, context: Any) -> int:
        stream: int = context.stream
        return stream

    def address(self, buffer: Any) -> int:
        address: int = buffer.__cuda_array_interface__["data"][0]
        return address

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        driver.on_stream(stream, "cuMemcpyDtoDAsync", target, source, size)()


def output_shapes(layer: RNN, operands: Operands) -> Outputs:
    shape, dtype = operands.x.shape, operands.x.dtype
    y: Any = ShapeDtypeStruct(layer.output_shape(shape), dtype)
    state: Any = ShapeDtypeStruct(layer.state_shape(shape), dtype)
    return Outputs(y, (state,) * len(layer.state_names))


def _pack(layout: Layout, weights: dict[str, Array]) -> Array:
    """The inverse of `Layout.views`."""
    slots = sorted(layout.slots.items(), key=lambda pair: pair[1].offset)
    ends = [*(slot.offset for _, slot in slots[1:]), layout.size]
    parts = []
    for (name, slot), end in zip(slots, ends, strict=True):
        stored = jnp.transpose(weights[name], slot.order or range(len(slot.shape))).ravel()
        parts.append(jnp.pad(stored, (0, end - slot.offset - stored.size)))
    return jnp.concatenate(parts)


def _stored(dtype: Any) -> Any:
    """The CUDA array interface has no name for bfloat16, so such arrays cross as their bits."""
    return jnp.uint16 if dtype == jnp.bfloat16 else dtype


class Kernels:
    """A runner's passes as functions of JAX's arrays. XLA allocates every buffer, the scratch included."""

    def __init__(self, platform: Platform, runner: Runner) -> None:
        self._platform, self._runner = platform, runner

    def scratch_shape(self, steps: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((max(self._runner.scratch_bytes(steps), 1),), jnp.uint8)

    def _launch(self, inputs: dict[str, Any], shapes: dict[str, Any], *scratch: Array) -> dict[str, Any]:
        """One pass. Both dicts have the names of `Addresses`. A `scratch` that is given becomes the result's."""
        platform, runner, steps = self._platform, self._runner, len(inputs["x"])

        def address(buffer: Any) -> int:
            if (at := platform.address(buffer)) % ALIGNMENT:
                raise ValueError(f"layerbench's kernels need arrays that are aligned to {ALIGNMENT} bytes.")
            return at

        def callback(context: Any, results: Any, *given: Any) -> None:
            at = Addresses(**jax.tree.map(address, {**given[-1], **results[1], "scratch": results[0]}))
            stream = platform.stream(context)
            # In a loop, XLA may hand over a slice of the stacked residuals, and so ignore the alias.
            if scratch and (saved := address(given[0])) != at.scratch:
                platform.copy(stream, at.scratch, saved, runner.scratch_bytes(steps))
            runner.launch(stream, steps, at)

        shapes = {**shapes, "workspace": ShapeDtypeStruct((platform.workspace_bytes,), jnp.uint8)}
        stored = jax.tree.map(lambda one: ShapeDtypeStruct(one.shape, _stored(one.dtype)), shapes)
        # The backward pass overwrites the scratch. Told so, XLA copies it if anything else still needs it.
        call = buffer_callback(
            callback,
            (self.scratch_shape(steps), stored),
            input_output_aliases={0: 0} if scratch else None,
            # XLA may then capture the callback's launches in the program's graph, and replay them without Python.
            command_buffer_compatible=True,
        )
        written, results = call(*scratch, jax.tree.map(lambda one: one.view(_stored(one.dtype)), inputs))
        return {"scratch": written, **jax.tree.map(lambda one, shape: one.view(shape.dtype), results, shapes)}

    def _inputs(self, operands: Operands) -> dict[str, Any]:
        x, weights, initial, flags = operands
        inputs = {"x": x, "weights": _pack(self._runner.layout, weights), "initial": initial}
        return inputs if flags is None else {**inputs, "flags": flags}

    def forward(self, operands: Operands) -> tuple[Outputs, Array]:
        """The outputs, and the scratch that `backward` needs."""
        results = self._launch(self._inputs(operands), output_shapes(self._runner.setting.layer, operands)._asdict())
        return Outputs(results["y"], results["final"]), results["scratch"]

    def backward(self, operands: Operands, y: Array, scratch: Array, given: Outputs, wants_dx: bool) -> Operands:
        """The operands' gradients from the outputs', of which `final` may be empty. Without `wants_dx`, x's is None."""
        inputs = self._inputs(operands) | {"y": y, "dy": given.y, "dfinal": given.final}
        names = ["weights", "initial", *["x"] * (wants_dx or self._runner.needs_dx)]
        results: Any = self._launch(inputs, {f"d{name}": inputs[name] for name in names}, scratch)
        return Operands(results.get("dx"), self._runner.layout.views(results["dweights"]), results["dinitial"], None)
