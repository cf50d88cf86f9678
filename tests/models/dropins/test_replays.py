"""When a pass is replayed from a graph. The driver and CuPy are mocks."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import pytest

pytest.importorskip("cupy")

from layerbench.models.dropins import gpu

STREAM, RUNS = 7, gpu.RUNS_BEFORE_GRAPH + 2


@pytest.fixture
def device(monkeypatch):
    for name in ("cupy", "driver", "GpuBackend"):
        monkeypatch.setattr(gpu, name, MagicMock())
    gpu.driver.is_capturing.return_value = False
    device = gpu.Gpu(0, "fp16")
    device.launch(STREAM, 0, Mock(), lambda stream: [])
    return device


def launches(device, key):
    """How many of the runs did the work itself."""
    work = Mock()
    for _ in range(RUNS):
        device.run(STREAM, work, key)
    return work.call_count


def test_work_that_repeats_is_replayed_on_the_callers_stream_with_that_streams_workspace(device):
    assert launches(device, object()) == launches(device, object()) == gpu.RUNS_BEFORE_GRAPH - 1
    instantiate = gpu.driver.Graph.return_value.instantiate
    assert [call.args for call in instantiate.call_args_list] == [(STREAM,)] * 2
    assert instantiate.return_value.call_count == 2 * (RUNS - gpu.RUNS_BEFORE_GRAPH + 1)
    captured_from = gpu.driver.Graph.call_args.args[0]
    assert captured_from != STREAM and device._workspaces[captured_from] is device._workspaces[STREAM]


def test_a_pass_that_brings_its_workspace_allocates_nothing_and_leaves_it_to_no_other(device, monkeypatch):
    monkeypatch.setattr(device, "view", lambda address, *_: address)
    allocations, move_to = gpu.cupy.empty.call_count, device.backend.move_to
    move_to.reset_mock()
    for stream, workspace in ((9, 256), (9, 256), (STREAM, 512), (STREAM, 0)):
        device.launch(stream, workspace, Mock(), lambda stream: [])
    assert [call.args for call in move_to.call_args_list] == [
        (9, 256),
        (STREAM, 512),
        (STREAM, gpu.cupy.empty.return_value),
    ]
    assert gpu.cupy.empty.call_count == allocations


def test_the_callers_own_capture_gets_the_launches_themselves(device):
    launches(device, key := object())
    gpu.driver.is_capturing.return_value = True
    assert launches(device, key) == RUNS


def test_work_is_replayed_by_its_key_alone_only_where_run_would_do_no_more(device):
    key, replay = object(), gpu.driver.Graph.return_value.instantiate.return_value
    assert not device.replay(STREAM, key)
    launches(device, key)
    replay.reset_mock()
    assert device.replay(STREAM, key) and not device.replay(STREAM + 1, key)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(device.replay, STREAM, key).result()
    gpu.driver.is_capturing.return_value = True
    assert not device.replay(STREAM, key) and replay.call_count == 1


def test_work_with_no_key_is_never_replayed(device):
    assert launches(device, None) == RUNS


def test_a_graph_that_the_driver_refuses_is_not_tried_again(device):
    gpu.driver.Graph.side_effect = RuntimeError("cuStreamEndCapture failed")
    with pytest.warns(UserWarning, match="one by one"):
        assert launches(device, object()) == RUNS
    assert gpu.driver.Graph.call_count == 1
