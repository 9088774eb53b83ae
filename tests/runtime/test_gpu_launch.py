"""What comes before a launch on a GPU, with the card played by mocks."""

from types import SimpleNamespace
from unittest import mock

import torch

from tilewright.runtime.launch import _launch_on_gpu


def test_the_thread_has_the_tensors_context_before_triton_is_called():
    calls, device = mock.MagicMock(), torch.device("cuda", 1)
    with mock.patch("torch.cuda.device", calls.guard), mock.patch("torch.cuda.set_device", calls.set_device):
        _launch_on_gpu({(1, 1, 1): calls.kernel}, (1, 1, 1), [SimpleNamespace(device=device)], (), {})
    names = [call[0] for call in calls.mock_calls]
    assert names == ["guard", "guard().__enter__", "set_device", "kernel", "guard().__exit__"]
    calls.set_device.assert_called_once_with(device)
