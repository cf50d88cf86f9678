"""The emulator notices the faults that the kernels' tests count on it for."""

import numpy as np
import pytest

pytest.importorskip("cupy")

from support.emulator import EmulatedBackend, needs_compiler

pytestmark = needs_compiler

SOURCE = """
extern "C" __global__ void turn(float* out, bool barrier) {
  __shared__ float board[128];
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
  board[own] = blockIdx.z * 128 + own;
  if (barrier) __syncthreads();
  out[blockIdx.z * 128 + own] = board[127 - own];
}
extern "C" __global__ void deadlock() {
  if (threadIdx.x == 0) __syncthreads();
  else __syncwarp();
}
"""


@pytest.fixture
def backend():
    return EmulatedBackend("fp32")


@pytest.fixture
def kernels(backend, tmp_path):
    (tmp_path / "faults.cu").write_text(SOURCE)
    return backend.module(tmp_path / "faults.cu", {})


@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier_changes_the_result(barrier, backend, kernels):
    out = backend.zeros((2, 128))
    kernels["turn"].bind(0, [1, 1, 2], [16, 8], out, barrier)()
    assert np.array_equal(backend.download(out), np.arange(256).reshape(2, 128)[:, ::-1]) == barrier


def test_a_write_past_an_array_is_reported(backend, kernels):
    out = backend.zeros((127,))
    kernels["turn"].bind(0, [1], [128], out, True)()
    with pytest.raises(AssertionError, match="wrote outside"):
        backend.wait()


@pytest.mark.parametrize("rest", [(), (1.0,), (1, 1)])
def test_wrong_arguments_are_reported(rest, backend, kernels):
    with pytest.raises(AssertionError, match="arguments differ"):
        kernels["turn"].bind(0, [1], [128], backend.zeros((128,)), *rest)()


def test_a_deadlock_is_reported(kernels):
    with pytest.raises(AssertionError, match="hung"):
        kernels["deadlock"].bind(0, [1], [32])()
