"""Find the fastest correct way to run a neural network on this machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerbench.api import benchmark
    from layerbench.harness.errors import UsageError
    from layerbench.impls.base import Implementation, Prepared, Problem, Unsupported
    from layerbench.impls.layers import RNN, Network

__all__ = ["RNN", "Implementation", "Network", "Prepared", "Problem", "Unsupported", "UsageError", "benchmark"]

# Names load on first use, so that workers and `layerbench --help` import neither Hydra nor pandas.
_HOMES = {
    "benchmark": "api",
    "UsageError": "harness.errors",
    **dict.fromkeys(("Implementation", "Prepared", "Problem", "Unsupported"), "impls.base"),
    **dict.fromkeys(("RNN", "Network"), "impls.layers"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerbench' has no attribute {name!r}")
    return getattr(import_module(f"layerbench.{_HOMES[name]}"), name)
