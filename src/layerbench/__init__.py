"""Find the fastest correct way to run a neural network on this machine.

The names in `__all__`, and those of `layerbench.torch`, are public. Every other module is internal.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerbench.api import benchmark
    from layerbench.harness.errors import UsageError
    from layerbench.impls.base import Implementation, Prepared, Problem, Unsupported
    from layerbench.impls.engine.optimizers import SGD, Adam, RMSProp
    from layerbench.impls.layers import (
        RNN,
        Activation,
        BatchNorm,
        Conv1D,
        Conv2D,
        Dense,
        Dropout,
        Embedding,
        Flatten,
        GlobalPool,
        LastStep,
        MatMul,
        Merge,
        Network,
        Pool,
        Reshape,
        Reverse,
        Tail,
    )
    from layerbench.models.history import History
    from layerbench.models.model import Model
    from layerbench.models.stored import ModelFileError

__all__ = [
    "RNN", "SGD", "Activation", "Adam", "BatchNorm", "Conv1D", "Conv2D", "Dense", "Dropout", "Embedding", "Flatten",
    "GlobalPool", "History", "Implementation", "LastStep", "MatMul", "Merge", "Model", "ModelFileError", "Network",
    "Pool", "Prepared", "Problem", "RMSProp", "Reshape", "Reverse", "Tail", "Unsupported", "UsageError", "benchmark",
]  # fmt: skip

# Names load on first use, so that workers and `layerbench --help` import neither Hydra nor pandas.
_HOMES = {
    **dict.fromkeys(__all__, "impls.layers"),
    "benchmark": "api",
    "UsageError": "harness.errors",
    "Model": "models.model",
    "History": "models.history",
    "ModelFileError": "models.stored",
    **dict.fromkeys(("Implementation", "Prepared", "Problem", "Unsupported"), "impls.base"),
    **dict.fromkeys(("SGD", "RMSProp", "Adam"), "impls.engine.optimizers"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        advice = import_module("layerbench.impls.advice").LAYERS.get(name)
        # `from layerbench import LSTM` would drop an AttributeError's message.
        if advice and sys._getframe(1).f_code.co_name == "_handle_fromlist":
            raise ImportError(f"layerbench has no {name}. {advice}")
        raise AttributeError(f"module 'layerbench' has no attribute {name!r}" + (f". {advice}" if advice else ""))
    return getattr(import_module(f"layerbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
