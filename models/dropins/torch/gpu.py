"""What a GPU needs beside the shared `Gpu` when PyTorch drives it."""

from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

from layerbench.impls.dtypes import DType
from layerbench.impls.engine.backend import Array
from layerbench.impls.runtime.cublas import WORKSPACE_BYTES
from layerbench.models.dropins.gpu import Gpu


class TorchGpu(Gpu):
    def __init__(self, index: int, dtype: DType) -> None:
        self._torch_workspaces: list[torch.Tensor] = []
        super().__init__(index, dtype)

    def identity(self) -> object:
        return [super().identity(), torch.backends.cudnn.version()]  # type: ignore[no-untyped-call]

    def _new_workspace(self) -> Array:
        """Only PyTorch's allocator may be called during a capture, and it may hold all the memory. It is not used
        otherwise, because the warm-up of `torch.compile`'s CUDA graphs refuses its memory that outlives the step."""
        if not torch.cuda.is_current_stream_capturing():
            with suppress(MemoryError):
                return super()._new_workspace()
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=torch.device("cuda", self._index))
        self._torch_workspaces.append(workspace)
        return self.view(workspace.data_ptr(), (WORKSPACE_BYTES,), "byte")

    def run(self, stream: int, work: Callable[[int], None], key: Hashable = None) -> None:
        if torch._C._cuda_getDevice() == self._index:
            return super().run(stream, work, key)
        with torch.cuda.device(self._index):
            return super().run(stream, work, key)

    def replay(self, stream: int, key: Hashable) -> bool:
        return torch._C._cuda_getDevice() == self._index and super().replay(stream, key)

    def _work_on(self, stream: int, work: Callable[[int], None]) -> None:
        """The work may include PyTorch's own copies."""
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._index)):  # type: ignore[no-untyped-call]
            work(stream)
