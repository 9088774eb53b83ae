"""What comes before Triton's launcher, with the card played by mocks."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPBackend
from triton.runtime.jit import create_function_from_signature

from tilewright.common.errors import LaunchError
from tilewright.runtime import gpu, launch
from tilewright.runtime.binding import bind
from tilewright.runtime.plan import Plan
from tilewright.runtime.settings import Settings
from tilewright.runtime.spec import Buffer, Descriptor, Scalar, Spec
from tilewright.runtime.targets import GPU_TARGETS

DEVICE = torch.device("cuda", 1)
GUARDED = ["guard", "guard().__enter__", "set_device", "launch", "guard().__exit__"]


@triton.jit
def kernel(x, step: tl.int64 = 5, BLOCK: tl.constexpr = 16):
    pass


@pytest.fixture
def calls(monkeypatch):
    calls = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", calls.guard)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: DEVICE.index)
    monkeypatch.setattr(gpu, "driver", mock.Mock(**{"active.get_current_stream": "stream of {}".format}))
    monkeypatch.setattr(kernel, "warmup", lambda grid, **_: {grid: calls.launch})
    monkeypatch.setattr(kernel, "run", calls.launch)
    return calls


def names(calls):
    return [name for name, *_ in calls.mock_calls]


def argument(length=64, is_aligned=True):
    return Spec(Buffer(DEVICE, 4 * length, is_aligned, is_argument=True, number=0), torch.float32, (length,), (1,))


def steps(grid=(2,), **keywords):
    plan = Plan(DEVICE, GPU_TARGETS["sm_90"])
    plan.launch(kernel, grid, **keywords)
    return bind(plan, None, 2, Settings(), None).steps


def specialization(**keywords):
    """By the rules for AMD, which are those for NVIDIA and one more."""
    binder = create_function_from_signature(kernel.signature, kernel.params, HIPBackend)
    return binder(**gpu.stand_ins(kernel, keywords))[1]


def test_the_thread_has_the_tensors_context_before_triton_is_called(calls, monkeypatch):
    monkeypatch.setattr(launch, "one_device", lambda devices: DEVICE)
    launch.launch(kernel, (1,), torch.ones(1))
    assert names(calls) == GUARDED
    calls.set_device.assert_called_once_with(DEVICE)


@pytest.mark.parametrize("has_descriptor, current", [(True, 1), (False, 0)])
def test_a_bound_launch_takes_the_guard_for_a_descriptor_or_another_card(calls, monkeypatch, has_descriptor, current):
    (step,) = steps(x=Descriptor(argument(), (64,), (1,), (16,)) if has_descriptor else argument())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    calls.reset_mock()
    step([torch.ones(64)])
    assert names(calls) == GUARDED
    calls.set_device.assert_called_once_with(DEVICE)
    assert calls.launch.call_args.kwargs == {"stream": "stream of 1"}


def test_each_call_fills_in_its_own_addresses_and_scalars(calls):
    (step,) = steps(x=(7, (argument()[3:], argument()[3:3]), None), step=Scalar(1, int))
    for x, number in [(torch.ones(64), 1), (torch.ones(64), 2**40)]:
        calls.reset_mock()
        step([x, number])
        nest = (7, (x[3:].data_ptr(), x[3:3].data_ptr()), None)
        assert calls.mock_calls == [mock.call.launch(nest, number, 16, stream="stream of 1")]


def test_an_empty_grid_is_no_step(calls):
    assert steps((2, 0), x=argument()) == ()


def test_a_missing_argument_is_named(calls):
    with pytest.raises(LaunchError, match="missing arguments: x"):
        steps()


@pytest.mark.parametrize(
    "x, expected",
    [
        (argument(), "DS"),
        (argument()[4:], "DS"),
        (argument()[1:], "S"),
        (argument(is_aligned=False), "S"),
        (argument(2**29 - 1), "DS"),
        (argument(2**29)[:4], "D"),
    ],
)
def test_a_pointer_is_specialised_on_its_alignment_and_the_size_of_its_buffer(x, expected):
    assert specialization(x=x)[0] == ("*fp32", expected)


def test_a_scalar_is_not_specialised_on_a_value():
    assert specialization(x=None, step=32)[1] == ("i64", "D")
    assert specialization(x=None, step=Scalar(0, int))[1] == ("i64", "")
