"""Every implementation and variant under test. A new one is tested by being listed here."""

import os

import pytest

from support.isolated import Subject

KERAS_ON_CPU = Subject("keras.Keras", "keras_jax", "cpu")
"""The whole suite takes it minutes, so unless the variable below is set it runs only a sample."""
ON_REQUEST = [
    *[KERAS_ON_CPU] * bool(os.environ.get("LAYERBENCH_TEST_KERAS_PEER")),
    Subject("keras.Keras", "keras_jax", "gpu"),
    *(Subject("onnxruntime.OnnxRuntime", "onnxruntime", device) for device in ("cpu", "gpu")),
    Subject("onnxruntime.OnnxRuntime", "onnxruntime", "gpu", {"graph": True, "nhwc": True}),
]
FUSIONS = ("none", "gates", "sequence", "full")
SUBJECTS = [
    Subject("numpy.Numpy", "numpy", "cpu"),
    *(Subject("scan.Scan", "numpy", "cpu", {"fusion": fusion}) for fusion in FUSIONS),
    *(Subject("scan.Scan", "cupy", "gpu", {"fusion": fusion}) for fusion in FUSIONS),
    Subject("scan.Scan", "cupy", "gpu", {"fusion": "full", "graph": True}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "standard"}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "standard", "graph": True}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "standard", "stepwise": True}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "persist_static"}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "persist_dynamic"}),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"algo": "persist_small_h", "graph": True}),
    Subject("cuda.Cuda", "cupy", "gpu", {"graph": True}),
    Subject("cuda.Cuda", "cupy", "gpu", {"clusters": False}),
    Subject("auto.Auto", "cupy", "gpu"),
    *(Subject("tensorflow.TensorFlow", "tensorflow", device) for device in ("cpu", "gpu")),
    *(Subject("tensorflow.TensorFlow", "tensorflow", device, {"xla": True}) for device in ("cpu", "gpu")),
    *(Subject("jax.Jax", "jax", device) for device in ("cpu", "gpu")),
    Subject("jax.Jax", "jax", "cpu", {"unroll": 4}),
    *(Subject("torch.Torch", "torch", device) for device in ("cpu", "gpu")),
    Subject("torch.Torch", "torch", "gpu", {"graph": True}),
    *ON_REQUEST,
]
LAYER_SUBJECTS = [
    Subject("numpy.Numpy", "numpy", "cpu"),
    Subject("scan.Scan", "numpy", "cpu"),
    Subject("scan.Scan", "cupy", "gpu", {"graph": True}),
    Subject("cudnn.Cudnn", "cupy", "gpu"),
    Subject("cudnn.Cudnn", "cupy", "gpu", {"graph": True, "deterministic": True}),
    Subject("cuda.Cuda", "cupy", "gpu", {"graph": True}),
    Subject("cuda.Cuda", "cupy", "gpu", {"kernel": "naive", "fuse": False}),
    Subject("cuda.Cuda", "cupy", "gpu", {"kernel": "tiled", "fuse": False}),
    Subject("auto.Auto", "cupy", "gpu"),
    *(Subject("tensorflow.TensorFlow", "tensorflow", device) for device in ("cpu", "gpu")),
    *(Subject("jax.Jax", "jax", device) for device in ("cpu", "gpu")),
    Subject("jax.Jax", "jax", "gpu", {"graph": True}),
    Subject("torch.Torch", "torch", "cpu"),
    Subject("torch.Torch", "torch", "gpu", {"graph": True}),
    Subject("torch.Torch", "torch", "gpu", {"compile": True, "graph": True}),
    *ON_REQUEST,
]
"""The variants that differ on the layers beside RNNs."""


def parameter(subject, *values, id=None):
    marks = [pytest.mark.gpu] if subject.device == "gpu" else []
    # Under xdist, one worker keeps all of a framework's tests, and so imports it once.
    marks.append(pytest.mark.xdist_group(str(subject) if subject.device == "gpu" else subject.framework))
    return pytest.param(subject, *values, marks=marks, id=id or str(subject))


every_subject = pytest.mark.parametrize("subject", [parameter(subject) for subject in SUBJECTS])
every_layer_subject = pytest.mark.parametrize("subject", [parameter(subject) for subject in LAYER_SUBJECTS])
