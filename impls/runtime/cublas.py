"""Matrix products through cuBLAS. CuPy's own have no bf16 or strided output, and cannot be captured in a graph."""

from ctypes import byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p

from layerbench.impls.dtypes import DType
from layerbench.impls.runtime.libraries import address, load_library
from layerbench.impls.runtime.types import Array, Call

WORKSPACE_BYTES = 32 << 20
"""What NVIDIA advises for Hopper. Without one of ours, cuBLAS allocates inside a captured graph."""
MIN_WORKSPACE_BYTES = 4 << 20
WORKSPACE_ALIGNMENT = 256
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "uint16": 14}
COMPUTE_TYPES: dict[DType, int] = {"fp64": 70, "fp32": 68, "tf32": 77, "fp16": 68, "bf16": 68}
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
DEFAULT_ALGORITHM = -1


def cublas_version() -> list[int]:
    load_library("cublasLt")
    parts = [c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        load_library("cublas").cublasGetProperty(index, byref(part))
    return [part.value for part in parts]


def _describe(matrix: Array) -> tuple[bool, int]:
    """Whether a matrix is stored transposed, and the distance between its stored rows."""
    (rows, columns), (down, across) = matrix.shape, (stride // matrix.itemsize for stride in matrix.strides)
    if columns == 1 or across == 1:
        return False, down if rows > 1 else columns
    if rows > 1 and down != 1:
        raise ValueError(f"cuBLAS cannot read a matrix with strides {matrix.strides}")
    return True, across


class Cublas:
    def __init__(self, dtype: DType, stream: int, workspace: Array) -> None:
        load_library("cublasLt")
        self._library, self._handle = load_library("cublas"), c_void_p()
        self._library.cublasGetStatusName.restype = c_char_p
        self._compute, self._scalar = COMPUTE_TYPES[dtype], c_double if dtype == "fp64" else c_float
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        self.move_to(stream, workspace)

    def move_to(self, stream: int, workspace: Array) -> None:
        """Products that are already bound move too."""
        # The handle holds only its address.
        self._workspace = workspace
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        self.keep_to(0, 1)

    def keep_to(self, part: int, parts: int) -> None:
        """Later products use only this part of the workspace, so that those with other parts can run beside them."""
        size = self._workspace.nbytes // parts // WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT
        start = c_void_p((address(self._workspace) or 0) + part * size)
        self._call("cublasSetWorkspace_v2", self._handle, start, c_size_t(size))

    def _check(self, status: int, name: str) -> None:
        if status:
            raise RuntimeError(f"{name} failed with {self._library.cublasGetStatusName(status).decode()}")

    def _call(self, name: str, *arguments: object) -> None:
        self._check(getattr(self._library, name)(*arguments), name)

    def matmul(self, out: Array, a: Array, b: Array, accumulate: bool) -> Call:
        if _describe(out)[0]:
            out, a, b = out.T, b.T, a.T
        (a_flipped, a_stride), (b_flipped, b_stride), (_, out_stride) = _describe(a), _describe(b), _describe(out)

        def operand(matrix: Array, stride: int) -> tuple[c_void_p, int, int]:
            return c_void_p(address(matrix)), DATA_TYPES[matrix.dtype.name], stride

        # cuBLAS is column-major, so it is asked for the transpose of the product.
        arguments = (
            *(self._handle, int(b_flipped), int(a_flipped), out.shape[1], out.shape[0], a.shape[1]),
            *(byref(self._scalar(1)), *operand(b, b_stride), *operand(a, a_stride)),
            *(byref(self._scalar(accumulate)), *operand(out, out_stride), self._compute, DEFAULT_ALGORITHM),
        )
        gemm = self._library.cublasGemmEx

        def run() -> None:
            if status := gemm(*arguments):
                self._check(status, "cublasGemmEx")

        return run

    def __del__(self) -> None:
        if getattr(self, "_handle", None):
            self._library.cublasDestroy_v2(self._handle)
