"""What reaches the CUDA driver through the real cuda-bindings, as told by stub_driver.c in a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from layerbench.impls.base import Unavailable
from layerbench.impls.runtime import driver

PRELUDE = """
import gc
from types import SimpleNamespace
import numpy as np
from layerbench.impls.runtime import driver

def array(address):
    return SimpleNamespace(data=SimpleNamespace(ptr=address))

def attempt(call):
    try:
        call()
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
"""
HIGH = 0x7F00_0000_0000
"""An address or a stream that does not fit in 32 bits."""
LOADED = ["cuModuleLoadData image", "cuModuleGetFunction 20 step"]


@pytest.fixture(scope="module")
def calls_of(tmp_path_factory):
    """Runs a script against the stub, and returns the lines that the two printed."""
    pytest.importorskip("cuda.bindings")
    headers = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if not headers or not shutil.which("gcc"):
        pytest.skip("needs gcc and cuda.h")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("stub_driver.c")
    flags = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, source, "-ldl", "-o", folder / "libcuda.so.1"], check=True)

    def run(script):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]
        done = subprocess.run(
            command, env=os.environ | {"LD_LIBRARY_PATH": str(folder)}, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def test_a_launch_arrives_with_its_geometry_attributes_and_arguments(calls_of):
    calls = calls_of(f"""
        kernel, arguments = driver.Module(b"image")["step"], (-5, 0.25, array({HIGH}), (None, 9))
        runs = [
            kernel.bind({HIGH}, [2], [64], *arguments),
            kernel.bind(0, [2, 3, np.int64(4)], [8, 4, 2], *arguments, options=driver.Options(99, cooperative=True)),
            kernel.bind(5, [32], [64], *arguments, options=driver.Options(cluster=16)),
            kernel.bind(5, [32], [64], *arguments, options=driver.Options(cluster=2, cooperative=True)),
        ]
        gc.collect()
        for run in runs:
            run()
        attempt(kernel.bind(5, [1], [2048], *arguments))
    """)
    launches = [
        f"grid=2,1,1 block=64,1,1 shared=0 stream={HIGH}",
        "grid=2,3,4 block=8,4,2 shared=99 stream=0 cooperative=1",
        "grid=32,1,1 block=64,1,1 shared=0 stream=5 cluster=16,1,1",
        "grid=32,1,1 block=64,1,1 shared=0 stream=5 cooperative=1 cluster=2,1,1",
    ]
    assert calls == [
        *LOADED,
        *(f"cuLaunchKernelEx 30 {launch} (-5 0.25 {HIGH} {{0 9}}) 0" for launch in launches),
        "CudaError: Kernel step failed with CUDA_ERROR_INVALID_VALUE",
    ]


def test_limits_are_lifted_and_read_by_the_drivers_numbers(calls_of):
    assert calls_of("""
        kernel = driver.Module(b"image")["step"]
        kernel.allow(driver.Options(70000, 8))
        kernel.allow(driver.Options(0, 16))
        print([kernel.resident_clusters(driver.Options(512, size)) for size in (4, 17)])
        print([driver.attribute(name) for name in driver.DEVICE_ATTRIBUTES])
    """) == [
        *LOADED,
        "cuFuncSetAttribute 30 8 70000",
        "cuFuncSetAttribute 30 8 0",
        "cuFuncSetAttribute 30 14 1",
        "cuOccupancyMaxActiveClusters 30 grid=4,1,1 block=32,1,1 shared=512 stream=0 cluster=4,1,1",
        "[7, 0]",
        "[3016, 3075, 3082, 3097, 3120]",
    ]


def test_a_graph_lives_as_long_as_its_call_and_a_failed_capture_is_ended(calls_of):
    capture = [f"cuStreamBeginCapture_v2 {HIGH} 1", "captured", f"cuStreamEndCapture {HIGH}"]
    assert calls_of(f"""
        graph = driver.Graph({HIGH}, [lambda: print("captured")])
        print(graph.node_count())
        run = graph.instantiate()
        del graph
        run()
        del run
        attempt(lambda: driver.Graph({HIGH}, [lambda: print("captured"), lambda: 1 / 0]))
        attempt(lambda: driver.Graph(13, []))
    """) == [
        *capture,
        "cuGraphGetNodes 40 0",
        "6",
        "cuGraphInstantiateWithFlags 40 0",
        f"cuGraphLaunch 50 {HIGH}",
        "cuGraphExecDestroy 50",
        "cuGraphDestroy 40",
        *capture,
        "ZeroDivisionError: division by zero",
        "cuGraphDestroy 40",
        "cuStreamBeginCapture_v2 13 1",
        "CudaError: cuStreamEndCapture failed with CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    ]


def test_copies_and_memsets_arrive_with_64_bit_addresses_and_sizes(calls_of):
    size = 1 << 33
    assert calls_of(f"""
        device, host = driver.pointer(array({HIGH})), {HIGH + 1}
        driver.on_stream(0, "cuMemsetD8Async", device, 0xFF, {size})()
        driver.on_stream(5, "cuMemcpyHtoDAsync", device, host, {size})()
        driver.on_stream(5, "cuMemcpyDtoHAsync", host, device, {size})()
        driver.on_stream({HIGH}, "cuMemcpyDtoDAsync", device, driver.pointer(array(0)), 0)()
    """) == [
        f"cuMemsetD8Async {HIGH} 255 {size} 0",
        f"cuMemcpyHtoDAsync_v2 {HIGH} {HIGH + 1} {size} 5",
        f"cuMemcpyDtoHAsync_v2 {HIGH + 1} {HIGH} {size} 5",
        f"cuMemcpyDtoDAsync_v2 {HIGH} 0 0 {HIGH}",
    ]


def test_a_thread_without_a_context_is_given_the_primary_one(calls_of):
    assert calls_of("""
        context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", 1))
        for _ in range(2):
            if not int(driver.call("cuCtxGetCurrent")):
                driver.call("cuCtxSetCurrent", context)
    """) == [
        "cuDeviceGet 1",
        "cuDevicePrimaryCtxRetain 4",
        "cuCtxGetCurrent 0",
        "cuCtxSetCurrent 10",
        "cuCtxGetCurrent 10",
    ]


def test_a_failed_load_names_the_status_and_any_remedy(calls_of):
    too_new, no_memory, _, absent = calls_of("""
        attempt(lambda: driver.Module(b"222"))
        attempt(lambda: driver.Module(b"2"))
        attempt(lambda: driver.Module(b"image")["absent"])
    """)
    assert too_new.startswith("Unavailable:") and "(CUDA_ERROR_UNSUPPORTED_PTX_VERSION). Upgrade NVIDIA's" in too_new
    assert no_memory == "CudaError: cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"
    assert absent == "CudaError: Finding kernel absent failed with CUDA_ERROR_NOT_FOUND"


def test_without_the_bindings_the_first_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    driver.bindings.cache_clear()
    with pytest.raises(Unavailable, match=r"cuda-bindings cannot be imported .* pip install"):
        driver.attribute("major")


def test_a_process_has_the_gpu_open_only_once_it_has_a_context(calls_of):
    calls = calls_of("""
        from layerbench.harness.device.gpu_context import has_gpu_open
        print(has_gpu_open(), "libcuda" in open("/proc/self/maps").read())
        driver.library()
        print(has_gpu_open())
        driver.call("cuDevicePrimaryCtxRetain", 0)
        print(has_gpu_open())
    """)
    assert calls == ["False False", "False", "cuDevicePrimaryCtxRetain 0", "True"]


def test_a_stream_says_whether_it_is_being_captured(calls_of):
    assert calls_of(f"print(*map(driver.is_capturing, (0, 5, {HIGH})))") == ["False True False"]
