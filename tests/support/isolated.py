"""Runs implementations in one helper process for each framework and device, since frameworks cannot share one."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from unittest import mock

import pytest

from layerbench.impls.tuning.ranking import prepare
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data

_pools = {}


@dataclass(frozen=True)
class Subject:
    """An implementation with its options, on a device."""

    target: str
    framework: str
    device: str
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        return self.target.split(".")[0]

    def __str__(self):
        return "-".join([self.name, self.device, *(f"{key}={value}" for key, value in self.options.items())])

    def build(self):
        module, name = f"layerbench.impls.{self.target}".rsplit(".", 1)
        return getattr(importlib.import_module(module), name)(**self.options)

    def prepare(self, problem):
        return prepare(self.build(), problem)

    def call(self, function, *arguments):
        """`function(self, *arguments)` in the helper process. It must be importable, so it lives under support/."""
        if find_spec(self.framework.removeprefix("keras_")) is None:
            pytest.skip(f"{self.framework} is not installed")
        if (self.framework, self.device) == ("onnxruntime", "gpu") and not _has_cuda_provider():
            pytest.skip("needs onnxruntime-gpu")
        key = self.framework, self.device
        if key not in _pools:
            _pools[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, key)
        try:
            return _pools[key].submit(function, self, *arguments).result(timeout=300)
        except (BrokenProcessPool, RuntimeError):
            # A CUDA fault outlives the call that caused it.
            _pools.pop(key).shutdown(wait=False)
            raise


def _has_cuda_provider():
    return "CUDAExecutionProvider" in importlib.import_module("onnxruntime").get_available_providers()


def _start(framework, device):
    from layerbench.harness.device.frameworks import worker_environment

    os.environ.update(worker_environment(framework, device))
    # Most of a tiny problem's time is compiling, which these flags halve. The harness's tests run without
    # them. XLA aborts on a flag that it does not know, so they are only given to a version that has them.
    if framework in ("jax", "keras_jax") and device == "cpu" and version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false"


def reasons_for(subject, problems):
    """Why it would refuse each of the problems that it would refuse."""
    return list(filter(None, map(subject.build().unsupported, problems)))


def verify_twice(subject, problem):
    """The verdicts on two sets of data, from one prepared object."""
    prepared = subject.prepare(problem)
    return [verify(prepared, problem, make_test_data(problem, index)) for index in range(2)]


def verify_traced(subject, problem):
    """With `torch.compile` stopping short of Inductor, whose C++ takes half a minute. Also the graphs that it made."""
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    backend = CompileCounterWithBackend("aot_eager")
    with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
        return verify_twice(subject, problem), backend.frame_count


def steps_before_capture(subject, problem):
    """How many steps PyTorch runs as it prepares, before it turns to the stream of its graph."""
    from layerbench.impls.torch import _Modules

    with mock.patch.multiple(_Modules, _work=mock.DEFAULT, _capture=mock.DEFAULT) as stand_ins:
        subject.build().prepare(problem)
    stand_ins["_capture"].assert_called_once()
    return stand_ins["_work"].call_count


def verify_fused(subject, problem):
    """PyTorch's fused inference on a CPU, with plain operators for cuDNN's. Also how often each of those ran."""
    import torch

    from layerbench.impls.torch import _Modules

    def add_relu(x, kernel, residual, scale, bias, *geometry):
        return (torch.nn.functional.conv2d(x, kernel, bias, *geometry) + scale * residual).relu()

    plain = mock.Mock(side_effect=lambda x, kernel, *rest: add_relu(x, kernel, 0, 0, *rest))
    adding = mock.Mock(side_effect=add_relu)
    with mock.patch.multiple(torch, cudnn_convolution_relu=plain, cudnn_convolution_add_relu=adding):
        with mock.patch("layerbench.impls.torch.fuses", return_value=True):
            prepared = _Modules(problem, graph=False, compile=False)
        failure = verify(prepared, problem, make_test_data(problem)).failure
        plain.reset_mock(), adding.reset_mock(), prepared.step()
    return failure, plain.call_count, adding.call_count


def run_steps(subject, problem, weights, inputs, steps=1):
    """The results after each step."""
    prepared = subject.prepare(problem)
    prepared.load(weights, inputs)
    results = []
    for _ in range(steps):
        prepared.step()
        prepared.wait()
        results.append({name: value.copy() for name, value in prepared.results().items()})
    return results


def jaxs_turns(subject, problem):
    """How often it takes the GPU for itself as it prepares."""
    with mock.patch("layerbench.impls.jax.alone") as alone:
        subject.prepare(problem)
    return alone.return_value.__enter__.call_count


def pytorchs_first_calls(subject, problem):
    """In order, as it prepares: "alone" and "shared" when it takes and leaves the GPU, and "conv" for a convolution."""
    import torch

    calls, convolve = [], torch.nn.functional.conv2d

    @contextmanager
    def alone():
        calls.append("alone")
        yield
        calls.append("shared")

    def conv2d(*arguments, **keywords):
        calls.append("conv")
        return convolve(*arguments, **keywords)

    with mock.patch("layerbench.impls.torch.alone", alone), mock.patch("torch.nn.functional.conv2d", conv2d):
        subject.prepare(problem)
    return calls
