"""A helper process for each of Keras's backends, since a process can have only one."""

import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec

import pytest


def _start(backend, home):
    os.environ.update(KERAS_BACKEND=backend, KERAS_HOME=home)


def _call(name, *arguments):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"support.dropins.{module}"), function)(*arguments)


@cache
def _helper(backend):
    home = tempfile.TemporaryDirectory()
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (backend, home.name)), home


def with_keras(backend, name, *arguments):
    """Call a function of this package, named as `module.function`, where Keras has this backend."""
    if find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    return _helper(backend)[0].submit(_call, name, *arguments).result(timeout=600)


def entries(passes, where):
    """How often a program of this many passes may enter Python. On a GPU, XLA replays those that come again."""
    return range(min(passes, 2) if where == "gpu" else passes, passes + 1)
