"""The workloads that are not one RNN, and the options that go with them."""

import json
import shlex
import shutil

import numpy as np
import pytest

from layerbench.harness.config import file_workload
from layerbench.harness.config.expand import expand
from layerbench.harness.errors import UsageError
from layerbench.harness.records.architecture import read_architecture, write_architecture
from layerbench.harness.records.record import Record
from layerbench.impls.layers import RNN, Conv2D, Dense, LastStep, MatMul, Network
from layerbench.models.formats import model_file as files
from layerbench.models.stored import ModelFileError, StoredNetwork
from support.networks import NETWORKS

GRU = (RNN("gru", 8, reset_after=False), LastStep(), Dense(1))


def case_of(*overrides):
    (case,) = expand(["impl=numpy", *overrides]).cases
    return case


def rerun(case):
    (again,) = expand(shlex.split(case.command())[2:]).cases
    return again


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Makes a file that the reader takes for this network."""
    stored = {}

    def read_model(path, weights=None):
        if path.read_text() not in stored:
            raise ModelFileError(f"{path} is not a model. Give another.")
        return stored[path.read_text()]

    def make(name, layers=GRU, shape=(None, 3), names=("encoder", "encoder", "${oc.env:HOME}")):
        stored[name] = StoredNetwork(layers, shape, {}, names)
        (tmp_path / name).write_text(name)
        return tmp_path / name

    monkeypatch.setattr(files, "read_model", read_model)
    file_workload._read.cache_clear()
    return make


def test_a_convolution_takes_numbers_or_pairs():
    keys = "height=9 width=11 channels=4 filters=6 kernel_size=[3,5] stride=2 padding=[0,1] groups=2 bias=false"
    case = case_of("workload=conv", *(f"workload.{key}" for key in keys.split()))
    layer = Conv2D(6, (3, 5), stride=2, padding=(0, 1), groups=2, bias=False)
    assert case.problem().network == Network((16, 9, 11, 4), (layer,))
    assert rerun(case).identity == case.identity


def test_two_spellings_of_one_convolution_share_an_identity():
    spelt = case_of("workload=conv", "workload.kernel_size=[3,3]", "workload.padding=valid")
    assert spelt.identity == case_of("workload=conv").identity


def test_a_transposed_matrix_is_given_transposed():
    case = case_of("workload=matmul", "workload.m=2", "workload.n=3", "workload.k=5", "workload.transpose_a=true")
    assert case.problem().network == Network((5, 2), (MatMul(3, transpose_a=True),))
    assert case.problem().network.output_shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "weights", "outputs"),
    [
        ("mnist_cnn", 50_186, 10),
        ("blur_mlp", 126_681, 1),
        ("resnet18", 11_689_512, 1000),
        ("resnet50", 25_557_032, 1000),
    ],
)
def test_the_named_networks_have_their_sizes(name, weights, outputs):
    network = case_of(f"workload={name}", "workload.batch_size=5").problem().network
    assert sum(map(np.prod, network.trainable_shapes().values())) == weights
    assert network.output_shape == (5, outputs)


@pytest.mark.parametrize(("name", "billions"), [("resnet18", 1.81), ("resnet50", 4.09)])
def test_a_resnet_takes_the_multiplications_that_torchvision_lists(name, billions):
    network = case_of(f"workload={name}", "workload.batch_size=1").problem().network
    assert round(network.multiplications() / 1e9, 2) == billions


def test_unet_classifies_each_pixel_of_an_image_that_it_can_halve_four_times():
    network = case_of("workload=unet", "workload.height=48").problem().network
    assert sum(map(np.prod, network.trainable_shapes().values())) == 31_030_658
    assert network.output_shape == (4, 48, 48, 2)
    with pytest.raises(UsageError, match="multiple of 16"):
        case_of("workload=unet", "workload.height=40")


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("groups=5", "divides both"),
        ("kernel_size=40", "does not fit"),
        ("kernel_size=[1,2,3]", "or a pair"),
        ("stride=0", "from 1"),
        ("dilation=1.5", "whole number"),
        ("padding=full", "valid, same"),
    ],
)
def test_an_impossible_convolution_is_refused_with_advice(key, advice):
    with pytest.raises(UsageError, match=advice):
        case_of("workload=conv", f"workload.{key}")


def test_each_kind_of_network_has_its_own_race(model):
    def labels(*overrides):
        return {case.label for case in expand([*overrides, "device=gpu"]).cases}

    shared = {"cuda graph", "tensorflow", "tensorflow xla", "jax", "torch", "torch graph", "numpy"}
    recurrent = {"cudnn best+graph", "cudnn standard", "scan full+graph", "jax unroll8"}
    assert labels("workload=rnn") == labels(f"workload.path={model('gru.h5')}") == shared | recurrent
    feedforward = shared | {"cudnn", "cudnn exhaustive_search+graph", "torch compile+graph"}
    assert labels("workload=blur_mlp") == feedforward
    assert labels("workload=mnist_cnn") == feedforward | {"jax graph"}


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ("cuda kernel=tiled fuse=false graph=true", "cuda tiled+no_fuse+graph"),
        ("cuda transfers=pinned", "cuda pinned"),
        ("cudnn workspace_limit_mb=0 deterministic=true", "cudnn workspace0mb+deterministic"),
    ],
)
def test_a_variant_names_the_options_that_matter(options, label):
    name, *keys = options.split()
    assert case_of("workload=conv", f"impl={name}", *(f"impl.{key}" for key in keys)).label == label


@pytest.mark.parametrize(
    ("variable", "text", "key", "value"),
    [
        ("FLAGS_conv_workspace_size_limit", "64", "workspace_limit_mb", 64),
        ("FLAGS_cudnn_exhaustive_search", "True", "exhaustive_search", True),
        ("FLAGS_cudnn_deterministic", "1", "deterministic", True),
        ("FLAGS_cudnn_batchnorm_spatial_persistent", "true", "batchnorm_spatial_persistent", True),
    ],
)
def test_a_flag_comes_from_the_environment_unless_the_command_line_has_it(monkeypatch, variable, text, key, value):
    conv = ("workload=conv", "impl=cudnn")
    plain, typed, rnn = case_of(*conv), case_of(*conv, f"impl.{key}={value}"), case_of("workload=rnn", "impl=cudnn")
    pinned = f"impl.{key}={plain.options[key]}"
    monkeypatch.setenv(variable, text)
    assert case_of(*conv) == typed
    assert typed.options[key] == value
    assert case_of(*conv, pinned) == plain
    assert case_of("workload=rnn", "impl=cudnn") == rnn

    monkeypatch.setenv(variable, "-2")
    with pytest.raises(UsageError, match=f"{variable}=-2"):
        case_of(*conv)
    assert case_of(*conv, pinned) == plain


@pytest.mark.parametrize("name", NETWORKS)
def test_an_architecture_reads_back_as_it_was_written(name):
    layers = NETWORKS[name].layers
    assert read_architecture(write_architecture((None, 3), layers)) == ((None, 3), layers, None)


@pytest.mark.parametrize("text", ["Dense(3)", "Input(3),Network(1,2)", "Input(3),Dense(units=len(x))", "Input(3),("])
def test_text_that_is_no_architecture_is_refused(text):
    with pytest.raises(ValueError, match="cannot be read"):
        read_architecture(text)


def test_a_file_is_known_by_its_architecture_and_not_by_its_path_or_names(model):
    first = case_of(f"workload.path={model('my model (1).h5')}")
    assert case_of(f"workload.path={model('b.h5', names=('x', 'y', 'z'))}").identity == first.identity
    assert case_of(f"workload.path={model('c.h5', (*GRU[:2], Dense(2)))}").identity != first.identity
    assert rerun(first).identity == first.identity


def test_a_record_rebuilds_its_network_without_the_file(model, tmp_path):
    case = case_of(f"workload.path={model('a.h5')}", "workload.seq_length=7", "workload.batch_size=2")
    stored = json.dumps(Record(case, "unsupported").to_json())
    shutil.rmtree(tmp_path)
    case = Record.from_json(json.loads(stored)).case
    assert case.problem().network == Network((7, 2, 3), GRU)
    assert case.workload.values["layer_names"] == ["encoder", "encoder", "${oc.env:HOME}"]


def test_only_a_size_that_the_file_leaves_free_can_be_set(model):
    path = f"workload.path={model('a.h5')}"
    assert case_of(path, "workload.input_size=3", "workload.seq_length=64").identity == case_of(path).identity
    for key in ("input_size", "height"):
        with pytest.raises(UsageError, match=f"workload.{key}=5 does not fit the model"):
            case_of(path, f"workload.{key}=5")


def test_a_missing_or_unreadable_model_is_refused(model, tmp_path):
    (tmp_path / "junk.h5").write_text("junk")
    for path, message in (
        (tmp_path / "none.h5", "Check the path"),
        (tmp_path / "junk.h5", "not a model"),
        ("null", "needs"),
    ):
        with pytest.raises(UsageError, match=message):
            case_of(f"workload.path={path}")


@pytest.mark.parametrize(
    "layer", ["RNN(gru,4,num_layers=1000000000)", "Conv(2,3)", "Reshape(5)", "Reshape([a])", "BatchNorm(1e999)"]
)
def test_a_malformed_or_endless_layer_is_refused_with_advice(layer):
    with pytest.raises(UsageError, match=r"workload\.architecture cannot be read"):
        expand(["workload=file", "impl=numpy", f"workload.architecture='Input(4,3),{layer}'"])


def test_a_sweep_for_any_workload_drops_a_fixed_size_that_the_named_one_lacks():
    cases = expand(["sweep=dtype", "workload=matmul", "impl=numpy"]).cases
    assert [(case.workload.name, case.invalid) for case in cases] == 5 * [("matmul", None)]


@pytest.mark.parametrize(
    ("override", "message"),
    [("impl.deterministic=2", "=2 is not valid. Give true or false"), ("workload.filters=3", "key of workload=conv")],
)
def test_a_near_miss_is_refused_with_advice(override, message):
    with pytest.raises(UsageError, match=message):
        expand(["workload=dense", "impl=cudnn", override])
