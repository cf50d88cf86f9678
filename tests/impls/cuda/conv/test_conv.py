"""Our convolution, matrix product and MLP kernels, run by the emulator and compiled by NVRTC."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Problem, Unsupported
from layerbench.impls.cuda import Cuda, fused_span
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv import op as conv
from layerbench.impls.cuda.conv.transposed import ConvTransposeOp
from layerbench.impls.cuda.mlp import op as mlp
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import Activation, Conv2D, Dense, Pool
from layerbench.impls.runtime.nvrtc import compile_file
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.emulator import ATTRIBUTES, EmulatedBackend, emulated_engine, needs_compiler
from support.networks import FUSED, MLPS, NETWORKS, net

pytestmark = needs_compiler


def run(network, dtype, mode, **options):
    problem = Problem(network, dtype, mode, "gpu")
    engine = emulated_engine(problem, Cuda(**options).make_op)
    assert verify(engine, problem, make_test_data(problem)).failure is None
    return engine


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("conv_grouped", "fp64", "naive"),
        ("conv_dilated", "fp32", "tiled"),
        ("conv_same_strided", "tf32", "tensor_core"),
        ("conv_aligned", "fp16", "tensor_core"),
        ("conv_depthwise", "bf16", "best"),
        ("matmul_ab", "bf16", "tensor_core"),
        ("transposed_trimmed", "fp32", "tiled"),
        ("transposed_with_gaps", "fp16", "tensor_core"),
    ],
)
def test_each_version_matches_the_reference(name, dtype, kernel):
    run(NETWORKS[name], dtype, "forward_backward", kernel=kernel)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("relu_pool", "tf32"), ("pool_tanh", "fp32"), ("pool1d", "fp16"), ("long_sum", "tf32"), ("leaky_pool", "fp32")],
)
def test_a_convolution_takes_its_activation_and_pooling_along(name, dtype):
    assert len(run(FUSED[name], dtype, "forward_backward").stages) == 1


def test_gelu_is_fused_only_in_inference_and_never_swapped_with_a_maximum():
    network = net((2, 6, 7, 3), Conv2D(4, 2), Activation("gelu"), Pool("max"))
    assert [stage.op.span for stage in run(network, "fp32", "forward").stages] == [2, 1]
    first, *rest = network.layers
    assert fused_span(Setting(EmulatedBackend("fp32"), first, network.input_shape, True, following=tuple(rest))) == 1


def test_an_mlp_kernel_takes_silu_and_stops_at_a_slope_that_it_has_no_place_for():
    network = net((5, 8), Dense(8), Activation("silu"), Dense(8), Activation("leaky_relu", 0.01))
    assert [stage.op.span for stage in run(network, "tf32", "forward").stages] == [3, 1]


@pytest.mark.parametrize(("channels", "dtype"), [(72, "fp16"), (40, "tf32")])
def test_a_lone_block_in_inference_has_more_warps_and_loads_further_ahead(channels, dtype):
    network = net((1, 6, 6, channels), Conv2D(128, 3))
    inferring, training = (
        run(network, dtype, mode).stages[0].op.launches["forward"] for mode in ("forward", "train_step")
    )
    assert (inferring.tiling.threads, inferring.tiling.ahead, inferring.early) == (256, 2, True)
    assert (training.tiling.threads, training.tiling.ahead, training.early) == (128, 1, False)


def test_without_fusion_each_layer_has_its_own_op():
    assert len(run(FUSED["relu_pool"], "fp32", "forward", fuse=False).stages) == 3


@pytest.mark.parametrize(("name", "dtype"), [("odd", "tf32"), ("odd", "fp16"), ("wide", "bf16"), ("tall", "tf32")])
def test_a_narrow_mlp_is_one_kernel(name, dtype):
    (stage,) = run(MLPS[name], dtype, "forward").stages
    assert len(list(stage.forward())) == 1


@pytest.mark.parametrize("dtype", ["tf32", "fp16"])
def test_a_few_rows_have_a_kernel_of_their_own(dtype):
    (stage,) = run(replace(MLPS["odd"], input_shape=(11, 301)), dtype, "forward").stages
    assert stage.op.launch.kernel == "mlp_few_rows"


def test_before_hopper_an_mlp_takes_mma_and_less_shared_memory(monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "major", 8)
    monkeypatch.setitem(ATTRIBUTES, "shared_bytes", 99 << 10)
    (stage,) = run(replace(MLPS["wide"], input_shape=(530, 16)), "tf32", "forward").stages
    assert stage.op.launch.defines["WARPGROUPS"] == 0


def test_a_row_of_nan_spoils_no_other_row_of_an_mlp():
    problem = Problem(MLPS["odd"], "tf32", "forward", "gpu")
    test_data, engine = make_test_data(problem), emulated_engine(problem, Cuda().make_op)
    test_data.inputs["x"][5] = np.nan
    engine.load(test_data.weights, test_data.inputs)
    engine.step()
    assert np.flatnonzero(np.isnan(engine.results()["y"])).tolist() == [5]


def test_a_tensor_past_32_bits_is_refused():
    setting = Setting(EmulatedBackend("fp16"), Dense(1 << 16), (1 << 16, 8), training=False)
    with pytest.raises(Unsupported, match="at most 2,147,483,647 values"):
        conv.ConvOp(setting, Chip(132, 1 << 17), "best", fuse=True)


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", "tf32"), ("sm_90a", "bf16")])
def test_the_kernels_compile(architecture, dtype):
    def setting(network, training):
        first, *rest = network.layers
        return Setting(EmulatedBackend(dtype), first, network.input_shape, training, following=tuple(rest))

    chip, dense = Chip(108, 163 << 10, warpgroups=architecture == "sm_90a"), setting(MLPS["odd"], False)
    launches = conv.ConvOp(replace(setting(FUSED["relu_pool"], True), wants_dx=False), chip, "best", True).launches
    modules = [(conv.SOURCE, launch.defines()) for launch in launches.values()]
    transposed = ConvTransposeOp(setting(NETWORKS["transposed_same"], False), chip, "best")
    modules.append((conv.SOURCE, transposed.launches["data"].defines()))
    for rows in (1, 10_000):
        op = mlp.MlpOp(replace(dense, input_shape=(rows, 75)), mlp.fusable_levels(dense), chip)
        modules.append((op.launch.source, op.defines()))
    assert all(
        compile_file(source, architecture, dtype, defines).cubin[:4] == b"\x7fELF" for source, defines in modules
    )
