import pytest

from layerbench.harness.nvml import gpu_name


def pytest_collection_modifyitems(items):
    if not gpu_name():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
