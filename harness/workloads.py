"""From a workload's keys to the network that they describe."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerbench.impls.layers import RNN, Network


def _lengths(given: Any, steps: int, batch: int) -> tuple[int, ...] | None:
    if given == "full":
        return None
    if given == "random":
        # Not the case's seed: lengths set the amount of work, and the seed is no part of a case's identity.
        lengths = np.random.default_rng(0).integers(1, steps + 1, batch)
        lengths[lengths.argmax()] = steps
        return tuple(int(length) for length in lengths)
    if isinstance(given, list) and len(given) == batch and all(type(n) is int and 1 <= n <= steps for n in given):
        return tuple(given)
    raise ValueError(
        f"workload.lengths={given} is not valid. Use full, random, or a list of {batch} lengths from 1 to {steps}."
    )


def _rnn(values: Mapping[str, Any]) -> Network:
    steps, batch, inputs = values["seq_length"], values["batch_size"], values["input_size"]
    layer = RNN(**{key: values[key] for key in RNN.__dataclass_fields__ if key in values})
    if layer.skip_input and inputs != layer.hidden_size:
        raise ValueError(
            f"workload.skip_input feeds the input straight to the gates. Set workload.input_size={layer.hidden_size}."
        )
    if layer.dropout and layer.num_layers == 1:
        raise ValueError("workload.dropout acts between stacked layers. Set workload.num_layers to 2 or more.")
    return Network((steps, batch, inputs), (layer,), _lengths(values["lengths"], steps, batch))


BUILDERS: dict[str, Callable[[Mapping[str, Any]], Network]] = {"rnn": _rnn}


def build_network(name: str, values: Mapping[str, Any]) -> Network:
    """Raises ValueError, with advice, for keys that contradict each other."""
    return BUILDERS[name](values)
