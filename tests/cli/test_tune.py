import json
import os

import pytest
import torch

from tests.kernels.stored_tiles import (
    CPU,
    PROBLEM,
    SHAPE,
    TileStopwatch,
    document,
    entry,
    fewer_rows_are_faster,
    stored,
    write,
)
from tilewright import ops
from tilewright.bench.tuning import tuner
from tilewright.bench.tuning.cases import cases_to_tune
from tilewright.cases import catalog
from tilewright.cases.declaration import Operator, benchmark, tensors
from tilewright.cases.maker import Maker


@pytest.fixture
def stopwatch(monkeypatch, tiles_file):
    small = Operator(lambda x: ops.softmax(x, 1), torch.softmax, tensors).benchmark("small", SHAPE)
    fake = TileStopwatch(fewer_rows_are_faster)
    monkeypatch.setattr(tuner, "stopwatch_for", lambda device: fake)
    monkeypatch.setattr(catalog, "all_cases", lambda: [small, benchmark("broken", "", lambda make: 1 / 0)])
    return fake


@pytest.fixture
def tune(tilewright, tiles_file):
    return lambda *arguments: tilewright("tune", "--device", "cpu", *arguments)


def test_tune_show_and_forget(tune, stopwatch, tiles_file):
    write(tiles_file, document(foreign := entry(hardware="[bold]another")))
    status, out, _ = tune("small")
    assert status == 0
    assert "rows=16 columns=64 -> rows=4 columns=64: 2.00x" in out
    assert f"Tiles changed: 1 of 1, in {tiles_file}" in out
    shown = tune("--show").out
    assert "[bold]another" in shown
    assert "rows=4 columns=64  in use" in shown
    assert "Forgot 1 tuned tile of" in tune("--forget").out
    assert stored(tiles_file) == [foreign]


def test_json_reports_tuned_tiles_and_failures(tune, stopwatch):
    status, out, err = tune("*", "--json")
    report = json.loads(out)
    (search,) = report["searches"]
    assert (search["problem"], search["tile"], search["finished"]) == (PROBLEM, {"rows": 4, "columns": 64}, True)
    assert report["failed_cases"] == {"broken": "ZeroDivisionError: division by zero"}
    assert (status, err) == (1, "tilewright: could not tune broken\n")


def test_ctrl_c_reports_what_was_kept(tune, stopwatch, tiles_file):
    def cost(rows, columns):
        if rows == 4:
            raise KeyboardInterrupt
        return fewer_rows_are_faster(rows, columns)

    stopwatch.cost = cost
    status, out, _ = tune("small")
    assert status == 130
    assert "-> rows=8 columns=64" in out
    assert "Stopped early" in out
    assert stored(tiles_file) == [entry(8, 64)]


def test_show_explains_each_entry(tune, tiles_file):
    write(tiles_file, document(entry(rows=8), entry(), entry(rows=float("nan")), None, entry(hardware="another")))
    statuses = [each["status"] for each in json.loads(tune("--show", "--json").out)["winners"]]
    starts = ["ignored: a later", "in use", "ignored: softmax_tile: its tile has rows=nan", "ignored: an", "other"]
    assert all(status.startswith(start) for status, start in zip(statuses, starts, strict=True))
    assert all(status in tune("--show").out for status in statuses)


def test_show_suits_any_terminal(tune, tiles_file):
    write(tiles_file, document(entry(hardware="Zo\xeb"), entry(hardware="\x1b[32m")))
    out = tune("--show").out
    assert "'Zo\\xeb'" in out
    assert "'\\x1b[32m'" in out


def test_showing_listing_and_forgetting_create_nothing(tune, tiles_file):
    assert tune("--show").out == f"No tuned tiles in {tiles_file}\n"
    assert json.loads(tune("--forget", "--json").out)["forgotten"] == 0
    assert "linear-gelu-fwd" in tune("--list").out
    assert not tiles_file.parent.exists()


@pytest.mark.parametrize(
    ("place", "complaint"),
    [
        ("off", "switches tuned tiles off"),
        (".", "not a regular file"),
        ("notes.txt", "not JSON"),
        ("notes.txt/tiles.json", "notes.txt is not a folder"),
        pytest.param("locked/tiles.json", "read-only", marks=pytest.mark.skipif(not os.geteuid(), reason="root")),
    ],
)
def test_an_unusable_file_is_an_error_before_any_timing(tune, stopwatch, tmp_path, monkeypatch, place, complaint):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "locked").mkdir(mode=0o555)
    monkeypatch.setenv("TILEWRIGHT_TILES", place if place == "off" else str(tmp_path / place))
    status, out, err = tune("small")
    assert (status, out, stopwatch.tiles) == (1, "", [])
    assert complaint in err
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_own_shapes_replace_the_default_cases_and_run():
    cases = cases_to_tune([], ["5 X 6 x 7", "2x5x6x7"], ["5x6x7"], ["2x4x9x8, out=6, kernel=3, stride=2, groups=2"])
    calls = [case.workload(Maker(CPU, torch.float32)).contenders[0].prepare() for case in cases]
    shapes = [(5, 6), (5, 6), (2, 5, 6), (2, 5, 6), (5, 7), (2, 6, 4, 3)]
    assert [call()[0].shape for call in calls] == shapes


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--matmul 64x64", "MxNxK"),
        ("--matmul 64x0x64", "positive sizes"),
        ("--linear [red]", "'[red]'"),
        ("--conv 1x2x3,out=1,kernel=1", "NxCxHxW"),
        ("--conv 1x2x8x8,out=4", "needs out and kernel"),
        ("--conv 1x2x8x8,out=4,kernel=3x3", "kernel must be one whole number"),
        ("--conv 1x2x8x8,out=4,kernel=3,stride=0", "1 or more"),
        ("--conv 1x2x8x8,out=4,kernel=3,pad=1", "'pad=1' does not set"),
        ("--conv 1x2x8x8,out=4,out=4", "twice"),
        ("--conv 1x2x8x8,out=3,kernel=3,groups=2", "groups must divide"),
        ("--conv 1x2x8x8,out=4,kernel=9", "larger than the padded image"),
        ("gem", "did you mean gemm"),
        ("--minutes 0", "above 0"),
        ("--minutes nan", "finite"),
        ("--show --forget", "only one"),
        ("gemm --forget", "no cases"),
    ],
)
def test_bad_arguments_are_named(tune, arguments, complaint):
    status, out, err = tune(*arguments.split())
    assert status in (1, 2)
    assert out == ""
    assert complaint in err
