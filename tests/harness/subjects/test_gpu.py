"""`race` on a GPU: graphs, our kernels, Triton, streams and mixed frameworks."""

import numpy as np
import pytest

import layerbench

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
QUICKLY = {"timing": {"processes": 1, "budget_s": 0.05}}


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = torch.nn.LSTM(64, 32, bidirectional=True, batch_first=True), torch.nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(self.rnn(x)[0] + x)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_the_winner_among_graphs_and_our_kernels_matches_the_model(mode, dtype):
    model, x = Tagger().cuda(), torch.randn(8, 100, 64, device="cuda")
    settings = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    variants = ["eager", "graph", "accelerate+graph"]
    result = layerbench.race(model, x, mode=mode, dtype=dtype, variants=variants, **QUICKLY)
    reasons = dict(zip(result.table.variant, result.table.reason, strict=True))
    assert (reasons["eager"], reasons["graph"]) == ("", "")
    # Where PyTorch's own LSTM is the faster, accelerate leaves it the work, and the row must not claim otherwise.
    assert not reasons["accelerate+graph"] or "left every RNN to PyTorch" in reasons["accelerate+graph"]
    other = torch.randn_like(x)
    torch.testing.assert_close(result.best(other).float(), model(other), atol=2e-2, rtol=2e-2)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32) == settings
    assert type(model.rnn) is torch.nn.LSTM


def test_a_model_on_the_host_is_moved_on_request_and_stays_where_it_was():
    model, x = torch.nn.Conv2d(3, 8, 3), torch.randn(2, 3, 16, 16)
    result = layerbench.race(model, x, device="gpu", variants=["channels_last+graph"], **QUICKLY)
    torch.testing.assert_close(result.best(x.cuda()).cpu(), model(x), atol=1e-4, rtol=1e-4)


def test_a_plain_tensor_of_a_model_on_the_host_is_moved_with_the_winner():
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.offset

    model, x = Shifted(8, 8), torch.randn(4, 8)
    model.offset = torch.randn(8)
    result = layerbench.race(model, x, device="gpu", variants=["eager"], **QUICKLY)
    torch.testing.assert_close(result.best(x.cuda()).cpu(), model(x), atol=1e-4, rtol=1e-4)
    assert not model.offset.is_cuda and not model.weight.is_cuda


def test_a_slice_keeps_its_strides_on_the_gpu():
    rivals = {"stock": lambda x: 2 * x, "assumes dense": lambda x: 2 * x.as_strided(x.shape, (x.shape[1], 1))}
    result = layerbench.race(rivals, torch.randn(64, 256, device="cuda")[:, :100], **QUICKLY)
    assert list(result.table.status) == ["ok", "wrong"], result


def test_a_triton_kernel_races_pytorchs_op():
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def kernel(x, y, n, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(y + at, tl.sigmoid(tl.load(x + at, at < n)), at < n)

    def mine(x):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
        return y

    result = layerbench.race({"stock": torch.sigmoid, "mine": mine}, torch.randn(100_000, device="cuda"), **QUICKLY)
    assert list(result.table.status) == ["ok", "ok"], result


def test_frameworks_may_be_mixed():
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    rivals = {
        "numpy": lambda x: np.tanh(x @ x),
        "torch": lambda x: torch.tanh(x @ x),
        "jax": jax.jit(lambda x: jax.numpy.tanh(x @ x)),
        "cupy": lambda x: cupy.tanh(x @ x),
    }
    x = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32) / 16
    table = layerbench.race(rivals, x, **QUICKLY).table.set_index("impl")
    assert list(table.status) == ["ok"] * 4, list(table.reason)
    assert list(table.device[list(rivals)]) == ["cpu", "gpu", "gpu", "gpu"]


def test_tf32_in_a_row_of_fp32_and_work_on_another_stream_are_wrong():
    def in_tf32(x):
        torch.backends.cuda.matmul.allow_tf32 = True
        return x @ x

    def on_a_side_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return x @ x

    rivals = {"stock": lambda x: x @ x, "tf32": in_tf32, "stream": on_a_side_stream}
    table = layerbench.race(rivals, torch.randn(2048, 2048, device="cuda"), **QUICKLY).table.set_index("impl")
    assert list(table.status[list(rivals)]) == ["ok", "wrong", "wrong"], list(table.reason)


@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_a_keras_rnn_on_each_backend_is_right_or_has_a_reason(mode):
    keras = pytest.importorskip("keras")
    layers, x = keras.layers, np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    model = keras.Sequential([keras.Input((3, 4)), layers.Bidirectional(layers.GRU(32)), layers.Dense(2)])
    # torch+jit would take minutes to compile, and every other test that times would wait for it.
    variants = ["jax+jit", "jax+accelerate+jit", "torch", "torch+accelerate"]
    table = layerbench.race(model, x, mode=mode, device="gpu", variants=variants, **QUICKLY).table.set_index("variant")
    assert set(table.status) <= {"ok", "unsupported"}, list(table.reason)
    assert list(table.status[variants[:2]]) == ["ok", "ok"], list(table.reason)
