"""What the ops of one backend share: cuDNN's handle, and how they ask for a workspace."""

from collections.abc import Iterable, Mapping
from ctypes import c_void_p
from typing import Any
from weakref import WeakKeyDictionary

import cupy

from layerbench.impls.base import Plan
from layerbench.impls.cudnn.library import Object, call
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Op, Setting, pass_scratch


def workspaces(plans: Iterable[Plan]) -> Mapping[str, Buffer]:
    """Never empty: some plans that need no workspace still refuse a null address."""
    return pass_scratch({plan.work: max(plan.workspace_bytes, 1) for plan in plans}, "byte")


def release_trial_memory() -> None:
    """CuPy's pool would keep a trial's buffers, and they would count in the case's peak."""
    cupy.get_default_memory_pool().free_all_blocks()


_handles: WeakKeyDictionary[GpuBackend, Object] = WeakKeyDictionary()


class SessionOp(Op):
    """An op that calls cuDNN, with the `handle` that all the ops of its backend share."""

    def __init__(self, setting: Setting[Any]) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self.setting, self.backend = setting, setting.backend
        if self.backend not in _handles:
            _handles[self.backend] = Object()
        self.handle = _handles[self.backend]
        self.follow_stream()

    def follow_stream(self) -> None:
        call("SetStream", self.handle, c_void_p(self.backend.stream))
