"""Every kernel compiles, with no GPU, and the cache survives damage."""

import pytest

pytest.importorskip("cupy")

from layerbench.impls.engine.gpu import POINTWISE_SOURCE
from layerbench.impls.engine.nvrtc import CELL_CODES, TYPE_CODES, compile_file
from layerbench.impls.scan.fused_gpu import SOURCE as CELLS_SOURCE


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_the_engines_and_the_scans_kernels_compile(architecture, dtype):
    assert b"pointwise_select" in compile_file(POINTWISE_SOURCE, architecture, dtype, {}).cubin
    for cell in CELL_CODES.values():
        assert b"cell_backward" in compile_file(CELLS_SOURCE, architecture, dtype, {"CELL": cell}).cubin


def test_a_damaged_cache_entry_is_compiled_again(tmp_path):
    def compile_gru():
        return compile_file(CELLS_SOURCE, "sm_90", "fp32", {"CELL": 1})

    first, second = compile_gru(), compile_gru()
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    third = compile_gru()
    assert [binary.was_cached for binary in (first, second, third)] == [False, True, False]
    assert first.cubin == second.cubin == third.cubin


def test_a_compile_error_names_the_file_and_the_cause(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text("__global__ void f() { undeclared(); }")
    with pytest.raises(RuntimeError, match=r"(?s)broken\.cu did not compile.*undeclared"):
        compile_file(source, "sm_90", "fp32", {})
