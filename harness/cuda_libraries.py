"""Which CUDA libraries are installed, and whether they load. Loading needs no GPU, but a broken library can crash."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from importlib import metadata

TIMEOUT_S = 120
NAMES_A_MAJOR = re.compile(r"(?:cupy[-_]cuda|jax[-_]cuda|nvidia[-_]cudnn[-_]cu)(12|13)")


@dataclass(frozen=True)
class Loaded:
    """A library's version, or why it did not load."""

    version: str = ""
    error: str = ""


def installed_majors(distributions: Iterable[str] | None = None) -> dict[int, list[str]]:
    """The installed packages that tie this environment to a CUDA major, by that major."""
    if distributions is None:
        distributions = (distribution.name or "" for distribution in metadata.distributions())
    majors: dict[int, list[str]] = {}
    for name in sorted(set(distributions)):
        if match := NAMES_A_MAJOR.match(name.lower()):
            majors.setdefault(int(match[1]), []).append(name)
    return majors


def _library(name: str) -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def _cupy() -> str:
    import cupy

    return str(cupy.__version__)


def _nvrtc() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library("nvrtc").nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _cublas() -> str:
    library, parts = _library("cublas"), [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        library.cublasGetProperty(index, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts)


def _cudnn() -> str:
    from layerbench.impls.cudnn.library import cudnn_version

    return cudnn_version()


def _frontend() -> str:
    from layerbench.impls.cudnn.graph import frontend

    frontend()
    return metadata.version("nvidia-cudnn-frontend")


def _cupti() -> str:
    from cupti import cupti  # noqa: F401

    return metadata.version("cupti-python")


LOADERS: dict[str, Callable[[], str]] = {
    "CuPy": _cupy,
    "NVRTC": _nvrtc,
    "cuBLAS": _cublas,
    "cuDNN": _cudnn,
    "cudnn-frontend": _frontend,
    "CUPTI": _cupti,
}


def _load_here(name: str) -> Loaded:
    try:
        return Loaded(LOADERS[name]())
    except ModuleNotFoundError as error:
        return Loaded(error=f"The module {error.name} is not installed.")
    except Exception as error:
        # CuPy frames its message with rules.
        lines = [line.strip() for line in str(error).splitlines() if re.search(r"\w", line)]
        return Loaded(error=lines[0].rstrip(".")[:300] + "." if lines else f"{type(error).__name__}.")


def load(name: str) -> Loaded:
    """Load one of `LOADERS` in a process of its own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, name]
    try:
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Loaded(error=f"Loading it took over {TIMEOUT_S} s.")
    if child.returncode or not child.stdout:
        return Loaded(error=f"Loading it ended the process, with code {child.returncode}.")
    return Loaded(**json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    print("\n" + json.dumps(asdict(_load_here(sys.argv[1]))), flush=True)
    # A library may print as it unloads.
    os._exit(0)
