import gc

import pytest
import torch

from tilewright.bench.timing import MAX_ROUNDS, MIN_ROUNDS, GpuStopwatch, HostStopwatch, Timing, time_in_turn


class ScriptedStopwatch:
    """Each call returns the seconds that it is to have taken."""

    def __init__(self):
        self.log = []

    def __call__(self, call, repeats):
        self.log.append((call(), repeats))
        return call()


def test_median_and_spread_ignore_an_outlier():
    timing = Timing([9, 10, 11, 8, 500])
    assert (timing.median, timing.spread) == (10, 0.2)


def test_contenders_take_turns_and_the_first_turn_rotates():
    stopwatch = ScriptedStopwatch()
    timings = time_in_turn([lambda: 1, lambda: 2, lambda: 3], stopwatch, seconds=0)
    assert [seconds for seconds, _ in stopwatch.log[3:12]] == [1, 2, 3, 2, 3, 1, 3, 1, 2]
    assert [each.samples for each in timings] == [[seconds] * MIN_ROUNDS for seconds in (1, 2, 3)]
    assert gc.isenabled()


def test_short_calls_are_repeated_within_a_sample():
    stopwatch = ScriptedStopwatch()
    time_in_turn([lambda: 0.0011, lambda: 0.02, lambda: 0.0], stopwatch, seconds=0)
    assert dict(stopwatch.log[3:]) == {0.0011: 5, 0.02: 1, 0.0: 1000}


@pytest.mark.parametrize(("seconds", "rounds"), [(0.5, MIN_ROUNDS), (3, 12), (1e6, MAX_ROUNDS)])
def test_the_time_allowed_sets_the_rounds(seconds, rounds):
    timings = time_in_turn([lambda: 0.125, lambda: 0.375], ScriptedStopwatch(), seconds)
    assert [len(each.samples) for each in timings] == [rounds, rounds]


def test_the_host_stopwatch_leaves_out_its_first_call(monkeypatch):
    costs, spent = iter([100, 1, 2, 3]), []
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.bench.timing.time.perf_counter", lambda: sum(spent))
        mean = HostStopwatch(torch.device("cpu"))(lambda: spent.append(next(costs)), 3)
    assert mean == 2


@pytest.mark.gpu
def test_the_gpu_stopwatch_waits_for_its_calls(device):
    count = torch.zeros(1, device=device)
    assert GpuStopwatch(device)(lambda: count.add_(1), 3) > 0
    assert torch.cuda.current_stream().query()
    assert count.item() == 3
