from functools import cache

import pytest


@pytest.fixture(scope="session")
def shared_devices():
    """They outlive a test, so that each kernel is verified once."""
    pytest.importorskip("cupy")
    from support.emulated_device import EmulatedDevice

    return cache(EmulatedDevice)


@pytest.fixture
def use_devices(monkeypatch, tmp_path):
    """Puts `devices(dtype)` in the place of the GPU. Ours wins every race, and fp32 is true fp32."""
    import torch

    from layerbench.models.dropins.torch import decision, operators

    def use(devices):
        monkeypatch.setattr(decision, "open_device", lambda device, dtype: devices(dtype))
        monkeypatch.setattr(operators, "_plans", {})
        operators._plan.cache_clear()
        return devices

    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(decision, "race", lambda *arguments: (1.0, 2.0))
    monkeypatch.setattr(operators, "_plans", {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    operators._plan.cache_clear()
    yield use
    operators._plan.cache_clear()


@pytest.fixture
def devices(use_devices, shared_devices):
    """The emulated device of each type."""
    for dtype in ("fp32", "tf32", "fp16"):
        shared_devices(dtype).searches.clear()
    return use_devices(shared_devices)


@pytest.fixture
def new_devices(use_devices, shared_devices):
    """As `devices`, but they have no kernels yet."""
    return use_devices(cache(shared_devices.__wrapped__))


@pytest.fixture
def launches(devices, monkeypatch):
    """Lists "forward" or "backward" for each pass that our kernels run."""
    from layerbench.models.dropins.runner import Runner

    passes, launch = [], Runner.launch

    def counting(runner, stream, steps, at, *rest):
        passes.append("backward" if at.dy else "forward")
        launch(runner, stream, steps, at, *rest)

    monkeypatch.setattr(Runner, "launch", counting)
    return passes
