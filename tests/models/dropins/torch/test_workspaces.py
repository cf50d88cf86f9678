"""Where cuBLAS's workspace for each stream comes from. The driver and both allocators are mocks."""

from unittest.mock import MagicMock, Mock

import pytest

torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")


@pytest.mark.parametrize(("capturing", "full"), [(False, False), (True, False), (False, True)])
def test_a_new_stream_takes_torchs_memory_only_in_a_capture_or_if_there_is_no_other(capturing, full, monkeypatch):
    from layerbench.models.dropins import gpu
    from layerbench.models.dropins.torch import gpu as torch_gpu

    ours, theirs = MagicMock(), MagicMock()
    theirs.cuda.is_current_stream_capturing.return_value = False
    monkeypatch.setattr(gpu, "cupy", ours)
    monkeypatch.setattr(gpu, "driver", MagicMock())
    monkeypatch.setattr(gpu, "GpuBackend", lambda *_: Mock(types={"byte": "uint8"}))
    monkeypatch.setattr(torch_gpu, "torch", theirs)
    device, call = torch_gpu.TorchGpu(0, "fp16"), Mock()
    theirs.cuda.is_current_stream_capturing.return_value = capturing
    ours.empty.side_effect = cupy.cuda.memory.OutOfMemoryError(1, 1) if full else None
    for _ in range(2):
        device.launch(7, 0, Mock(), lambda stream: [call])
    assert call.call_count == 2 and theirs.empty.call_count == (capturing or full)
    device.backend.move_to.assert_called_with(7, (ours.ndarray if capturing or full else ours.empty).return_value)
