import itertools
import subprocess
import sys

import pytest
import torch
from triton.runtime.errors import OutOfResources

import tilewright as tw
from tests.kernels.stored_tiles import (
    CPU,
    DEFAULT,
    SHAPE,
    TileStopwatch,
    document,
    entry,
    fewer_rows_are_faster,
    launches_of,
    softmax_tile_launched,
    stored,
    write,
)
from tilewright.bench.tuning.tuner import Tuner
from tilewright.cases.declaration import Operator, benchmark, tensors
from tilewright.cases.families.optim import steps
from tilewright.kernels.dense.softmax import softmax_tile
from tilewright.kernels.shared.batches import update_tile
from tilewright.runtime.targets import device_target


def softmax_case(name="softmax", shape=SHAPE, ours=lambda x: tw.ops.softmax(x, 1)):
    return Operator(ours, torch.softmax, tensors).benchmark(name, shape)


def present_rows():
    return softmax_tile(device_target(CPU), *SHAPE[::-1], False, False).rows


def tune(stopwatch, *cases, seconds=1000, clock=lambda: 0):
    tuner = Tuner(cases or [softmax_case()], CPU, torch.float32, stopwatch, clock)
    list(tuner.run(seconds))
    return tuner


def only_search(tuner):
    (search,) = tuner.searches.values()
    return search


@pytest.mark.slow
def test_it_climbs_to_the_best_tile_and_a_later_process_launches_it(tiles_file):
    search = only_search(tune(TileStopwatch(fewer_rows_are_faster)))
    assert (search.is_finished, search.speedup) == (True, pytest.approx(2))
    assert stored(tiles_file) == [entry(4, 64)]
    script = "from tests.kernels.stored_tiles import softmax_tile_launched; print(softmax_tile_launched())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(4, 64)\n"


@pytest.mark.parametrize("seconds", [1.0, 1e-3])
def test_a_slight_gain_does_not_win(tiles_file, seconds):
    search = only_search(tune(TileStopwatch(lambda *tile: seconds * (1.0 if tile == DEFAULT else 0.98))))
    assert len(search.tried) == 6
    assert not tiles_file.exists()


@pytest.mark.parametrize(
    "costs",
    [
        pytest.param(lambda: itertools.chain([0.5] * 7, itertools.repeat(1.0)), id="faster only the first time"),
        pytest.param(lambda: itertools.cycle([0.5, 1.5, 0.5, 1.5, 0.5]), id="faster in too few rounds"),
    ],
)
def test_luck_does_not_win(tiles_file, costs):
    lucky = costs()
    stopwatch = TileStopwatch(lambda *tile: next(lucky) if tile == (8, 64) else 1.0)
    tune(stopwatch)
    assert (8, 64) in stopwatch.tiles
    assert not tiles_file.exists()


def test_a_tuned_tile_may_not_slow_another_case_that_would_share_it(tiles_file):
    def stopwatch(call, repeats):
        (keywords,) = launches_of(call, execute=False)
        return 1.0 if keywords["BLOCK_ROWS"] != 8 else 1.1 if keywords["LOG"] else 0.5

    other = softmax_case("log", (120, 50), lambda x: tw.ops.log_softmax(x, 1))
    assert len(only_search(tune(stopwatch, softmax_case(), other)).cases) == 2
    assert not tiles_file.exists()
    assert only_search(tune(stopwatch)).tile["rows"] == 8


def wrong(x):
    return tw.ops.softmax(x, 1) * 1.01


def unwritten(x):
    return torch.empty_like(x)


def too_large(x):
    raise OutOfResources(300_000, 232_448, "shared memory")


@pytest.mark.parametrize(
    ("fault", "reason"), [(wrong, "disagrees"), (unwritten, "error of nan"), (too_large, "OutOfResources: out of")]
)
def test_a_faulty_tile_is_skipped_untimed_and_unseated_if_stored(tiles_file, fault, reason):
    stopwatch = TileStopwatch(fewer_rows_are_faster)
    case = softmax_case(ours=lambda x: fault(x) if present_rows() == 4 else tw.ops.softmax(x, 1))
    for before in ([], [entry(4, 64)]):
        write(tiles_file, document(*before))
        search = only_search(tune(stopwatch, case))
        assert [tile for tile, _ in search.skipped].count({"rows": 4, "columns": 64}) == 1
        assert all(reason in why for _, why in search.skipped)
        assert stored(tiles_file) == [entry(8, 64)]
    assert (4, 64) not in stopwatch.tiles


def test_a_tuned_tile_that_has_fallen_behind_the_default_is_removed(tiles_file):
    write(tiles_file, document(entry(4, 32)))
    tune(TileStopwatch(lambda *tile: 0.9 if tile == DEFAULT else 1.0))
    assert stored(tiles_file) == []
    assert softmax_tile_launched() == DEFAULT


def test_an_interruption_keeps_the_tuned_tiles_so_far(tiles_file):
    def cost(rows, columns):
        if rows == 4:
            raise KeyboardInterrupt
        return fewer_rows_are_faster(rows, columns)

    with pytest.raises(KeyboardInterrupt):
        tune(TileStopwatch(cost))
    assert stored(tiles_file) == [entry(8, 64)]
    assert softmax_tile_launched() == (8, 64)


def test_the_budget_is_shared_and_kept(tiles_file):
    stopwatch = TileStopwatch(lambda *tile: 1.0)
    cases = softmax_case(), softmax_case("taller", (200, 60))
    # A candidate that ties takes 4 samples.
    tuner = tune(stopwatch, *cases, seconds=4 * 4, clock=lambda: len(stopwatch.tiles))
    assert [(len(search.tried), search.is_finished) for search in tuner.searches.values()] == [(2, False)] * 2


def test_a_failing_case_does_not_stop_the_others(tiles_file):
    tuner = tune(TileStopwatch(fewer_rows_are_faster), softmax_case("broken", ours=too_large), softmax_case())
    assert list(tuner.failures) == ["broken"]
    assert stored(tiles_file) == [entry(4, 64)]


def test_an_update_in_place_is_compared_from_fresh_state(tiles_file):
    def stopwatch(call, repeats):
        call()
        return 0.5 if update_tile(device_target(CPU)).block == 128 else 1.0

    search = only_search(tune(stopwatch, benchmark("sgd", "", lambda make: steps("SGD", [(33, 7)], make))))
    assert search.skipped == []
    assert stored(tiles_file)[0]["tile"] == search.default | {"block": 128}
