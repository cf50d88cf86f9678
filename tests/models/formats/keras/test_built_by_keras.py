"""Files that Keras itself saves give Keras's own outputs."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from layerbench import Model
from layerbench.cli import main
from layerbench.models.formats.keras import read_keras
from layerbench.models.formats.model_file import read_model
from layerbench.models.stored import ModelFileError
from support.keras_files import TOLERANCE, error_of, predict

SCRIPT = Path(__file__).parents[3] / "support" / "keras_zoo.py"
RANDOM_MODELS, RANDOM_GRAPHS = 20, 9
pytestmark = pytest.mark.skipif(not find_spec("keras"), reason="Keras is not installed")


def build(folder, chains, backend):
    settings = {"KERAS_HOME": str(folder), "KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, SCRIPT, folder, str(chains), str(RANDOM_GRAPHS), "keras"]
    built = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Layer .* runs on scan")
def test_random_graphs_give_the_outputs_of_keras_on_a_gpu(tmp_path):
    build(tmp_path, 0, "jax")
    errors = {}
    for folder, impl in product((tmp_path / "good").glob("random_*"), ("cuda", "cudnn")):
        with np.load(folder / "expected.npz") as expected:
            outputs = Model.load(folder / "model.keras", impl=impl).predict(expected["inputs"])
            errors[folder.name, impl] = error_of(outputs, expected["outputs"])
    assert len(errors) >= 2 * RANDOM_GRAPHS and all(error <= TOLERANCE for error in errors.values()), errors


# One test, so that Keras starts once however the tests are shared among processes.
def test_models_that_keras_builds_and_saves(tmp_path, subtests):
    build(tmp_path, RANDOM_MODELS, "tensorflow")
    good, refused = sorted((tmp_path / "good").iterdir()), sorted((tmp_path / "refused").iterdir())
    assert len(good) > RANDOM_MODELS + RANDOM_GRAPHS and refused

    for folder in good:
        with subtests.test(folder.name):
            every_form_gives_the_outputs_of_keras(folder)
    for path in refused:
        with subtests.test(path.name), pytest.raises(ModelFileError, match="'culprit'"):
            read_keras(path)
    for policy in ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64"):
        with subtests.test(policy):
            outputs = predict(tmp_path / f"{policy}.keras", [[1, 2]])
            assert (outputs.item(), outputs.dtype) == (4.5, "float64" if policy == "float64" else "float32")


def every_form_gives_the_outputs_of_keras(folder):
    with zipfile.ZipFile(folder / "model.keras") as archive:
        archive.extractall(folder / "unpacked")
    for output in ("text", "model.safetensors"):
        assert main(["export", str(folder / "model.keras"), "-o", str(folder / output)]) == 0
    forms = [(name, None) for name in ("model.keras", "model.h5", "unpacked")]
    forms += [("model.json", folder / name) for name in ("model.weights.h5", "model.h5", "text")]
    with np.load(folder / "expected.npz") as expected:
        for name, weights in forms:
            outputs = predict(folder / name, expected["inputs"], weights)
            assert error_of(outputs, expected["outputs"]) <= TOLERANCE, (name, weights)
    exported, read = read_model(folder / "model.safetensors"), read_keras(folder / "model.keras")
    assert (exported.layers, exported.edges, exported.sample_shape) == (read.layers, read.edges, read.sample_shape)
    np.testing.assert_equal(dict(exported.weights), dict(read.weights))
