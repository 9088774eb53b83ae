"""From its fourth call of a kind, an operator's allocations and launches are replayed. Nobody must be able to tell."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tilewright.common.errors import LaunchError
from tilewright.kernels.dense.elementwise.tiles import map_tile
from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.runtime import overrides
from tilewright.runtime.cpu import recording
from tilewright.runtime.cpu.replay import CALLS_BEFORE_RECORDING, Replays, _Script
from tilewright.runtime.launch import checked_mode, launch, observing
from tilewright.runtime.targets import GPU_TARGETS, tiles_for
from tilewright.verify.case import Maker, evaluate
from tilewright.verify.cases import all_cases

CASES = {case.name: case for case in all_cases()}


@pytest.fixture(autouse=True)
def plays(monkeypatch):
    """Gains an entry for each replay."""
    played, play = [], _Script.play
    monkeypatch.setattr(_Script, "play", lambda script, args: played.append(script) or play(script, args))
    with checked_mode(False):
        yield played


def learn(function, *args):
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        function(*args)


@pytest.mark.parametrize("name", ["conv2d-odd", "linear-gelu-odd", "swiglu-odd", "layer_norm-odd", "cross_entropy-odd"])
def test_a_replay_on_other_values_gives_the_same_bits_and_strides(name, plays):
    def results(seed):
        make = Maker(torch.device("cpu"), torch.float32, generator=torch.Generator().manual_seed(seed))
        return evaluate(CASES[name].ours, CASES[name].inputs(make), 1, make.like)

    expected = results(0)
    learn(results, 1)
    plays.clear()
    found = results(0)
    assert len(plays) >= 2
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


@triton.jit
def subtract(a_ptr, b_ptr, out_ptr):
    offs = tl.arange(0, 4)
    tl.store(out_ptr + offs, tl.load(a_ptr + offs) - tl.load(b_ptr + offs))


def difference(a, b):
    launch(subtract, (1,), a[2:], b, out := a.new_empty(4))
    return out


def test_views_follow_their_inputs_and_results_are_new(plays):
    call, values = Replays(difference, [0, 1], []).call, torch.arange(20.0) ** 2
    learn(call, values[:6], torch.ones(4))
    first, second = call(values[3:9], torch.ones(4)), call(values[:6], values[:4])
    assert len(plays) == 2
    assert (first.tolist(), second.tolist()) == ([24, 35, 48, 63], [4, 8, 12, 16])


def test_inputs_that_shared_memory_are_not_confused_later():
    call, values = Replays(difference, [0, 1], []).call, torch.arange(6.0)
    learn(call, values, values[:4])
    assert call(values, torch.ones(4)).tolist() == [1, 2, 3, 4]


ELSEWHERE = torch.ones(4)
UNREPEATABLE = {
    "arithmetic": lambda a, b: difference(a * 2, b),
    "a hidden copy": lambda a, b: difference(a, b[:2].expand(2, 2).reshape(4)),
    "a value": lambda a, b: difference(a if b[0] < 2 else a.new_zeros(6), b),
    "a list": lambda a, b: difference(a[: 6 + int(b.tolist()[0])], b),
    "a write": lambda a, b: difference(a, b).add_(b),
    "an address": lambda a, b: difference(a[a.data_ptr() % 2 :], b),
    "a storage offset": lambda a, b: difference(a.as_strided((6,), (1,), 0), b),
    "another tensor": lambda a, b: difference(a, ELSEWHERE),
    "a view as the result": lambda a, b: difference(a, b)[1:],
    "an input as the result": lambda a, b: (difference(a, b), b)[1],
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_anything_but_allocations_views_and_launches_is_run_each_time(name, plays):
    call = Replays(UNREPEATABLE[name], [0, 1], []).call
    learn(call, torch.ones(6), torch.ones(4))
    a, b = torch.arange(6.0), torch.arange(3.0, 7.0)
    assert torch.equal(call(a, b), UNREPEATABLE[name](a, b))
    assert not plays


@pytest.mark.parametrize(
    "function",
    [
        lambda a, n: difference(a.narrow(0, n, 6), a),
        lambda a, n: difference(a.select(0, index=n).expand(6), a),
        lambda a, n: a.new_empty((n, 0)),
        lambda a, n: torch.empty(n, 0),
    ],
    ids=["start", "keyword", "size", "first argument"],
)
def test_a_tensor_that_stands_for_an_integer_is_read_each_time(function, plays):
    call, values = Replays(function, [0, 1], []).call, torch.arange(12.0)
    learn(call, values, torch.tensor(1))
    call(values, torch.tensor(3))
    assert not plays


def test_deterministic_mode_fills_what_no_kernel_writes(plays):
    call, x = Replays(lambda x: x.new_empty(64), [0], []).call, torch.ones(1)
    learn(call, x)
    with nan_in_empty_tensors():
        assert call(x).isnan().all()
    assert plays


def test_an_interrupted_recording_leaves_nothing_behind(plays):
    def interrupted(a, b):
        if recording.in_progress and interruptions:
            raise interruptions.pop()
        return difference(a, b)

    interruptions = [KeyboardInterrupt]
    call, inputs = Replays(interrupted, [0, 1], []).call, (torch.ones(6), torch.ones(4))
    with pytest.raises(KeyboardInterrupt):
        learn(call, *inputs)
    assert not recording.in_progress and not torch._C._is_torch_function_mode_enabled()
    learn(call, *inputs)
    assert plays


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_forgets_the_recordings_of_other_threads(monkeypatch):
    monkeypatch.setitem(recording.in_progress, 0, recording.Recording([]))
    if not (child := os.fork()):
        os._exit(len(recording.in_progress))
    assert os.waitpid(child, 0)[1] == 0


def test_strides_dtypes_and_the_sign_of_zero_make_another_kind():
    x = -torch.arange(1.0, 5.0).view(2, 2)
    learn(tw.ops.leaky_relu, x, 0.0)
    assert tw.ops.leaky_relu(x, 0.0).signbit().all()
    assert not tw.ops.leaky_relu(x, -0.0).signbit().any()
    learn(tw.ops.leaky_relu, x, 2.0)
    for other in (x.T, x.double()):
        torch.testing.assert_close(tw.ops.leaky_relu(other, 2.0), 2 * other, check_stride=True)


def test_errors_are_those_of_a_first_call(plays):
    logits = torch.randn(3, 5)
    learn(tw.ops.cross_entropy, logits, torch.tensor([0, 1, 2]))
    with pytest.raises(IndexError, match="7"):
        tw.ops.cross_entropy(logits, torch.tensor([0, 7, 2]))
    logits.untyped_storage().resize_(0)
    with pytest.raises(LaunchError, match="storage"):
        tw.ops.cross_entropy(logits, torch.tensor([0, 1, 2]))
    assert len(plays) == 2


@pytest.mark.parametrize(
    "setting",
    [checked_mode, lambda: observing(lambda *_: None), lambda: tiles_for(GPU_TARGETS["sm_80"])],
    ids=["checked", "observed", "as for a GPU"],
)
def test_nothing_is_replayed_under_a_setting_that_watches_launches(setting, plays):
    x = torch.randn(9)
    learn(tw.ops.relu, x)
    with setting():
        learn(tw.ops.relu, x)
        tw.ops.relu(x)
    assert not plays


def test_a_pinned_tile_and_the_thread_count_make_another_kind(plays):
    x, threads = torch.randn(9), torch.get_num_threads()
    learn(tw.ops.relu, x)
    torch.set_num_threads(threads + 1)
    try:
        tw.ops.relu(x)
    finally:
        torch.set_num_threads(threads)
    with map_tile.pinned(steps=2):
        tw.ops.relu(x)
    assert not plays


def test_threads_that_record_and_replay_at_once(plays):
    def work(seed):
        x = torch.full((seed % 5 + 2,), seed - 100.0)
        return torch.equal(tw.ops.relu(x), x.relu())

    overrides.note_change()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(400)))
    assert plays
