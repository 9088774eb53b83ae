import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.stored_tiles import CPU, DEFAULT, PROBLEM, document, entry, softmax_tile_launched, stored, write
from tilewright.kernels.dense.conv.depthwise import depthwise, depthwise_weight_grad
from tilewright.kernels.dense.gemm import gemm
from tilewright.kernels.dense.softmax import softmax_tile
from tilewright.kernels.tiling import tuned, tuned_file
from tilewright.kernels.tiling.choice import TUNABLE_CHOICES, reload_tuned_tiles, tunable
from tilewright.kernels.tiling.tuned_file import TunedTilesError
from tilewright.runtime import targets
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS, Target, device_target

pytestmark = pytest.mark.filterwarnings("error:Tilewright")

# Written by release 9013686: for each of its tunable choices, a tile other than the default, on a CPU and on a card.
RELEASED = Path(__file__).with_name("released_tiles.json")
RELEASED_TARGETS = {"a CPU": Target("cpu", 4), "a card": GPU_TARGETS["sm_90"]}


def test_nearby_shapes_share_a_tuned_tile(tiles_file):
    write(tiles_file, document(entry()))
    assert softmax_tile_launched((100, 60)) == softmax_tile_launched((128, 33)) == (4, 32)
    assert softmax_tile_launched((129, 60)) == DEFAULT


def test_a_tuned_tile_is_for_one_thread_count(tiles_file):
    write(tiles_file, document(entry()))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert softmax_tile_launched() == DEFAULT
    finally:
        torch.set_num_threads(threads)
    assert softmax_tile_launched() == (4, 32)


def test_entries_of_other_hardware_are_neither_used_nor_judged(tiles_file):
    write(tiles_file, document(entry(hardware="another"), entry(hardware="another", choice="newer")))
    assert softmax_tile_launched() == DEFAULT


def test_pinning_beats_a_tuned_tile_and_pretending_ignores_it(tiles_file):
    write(tiles_file, document(entry()))
    with softmax_tile.pinned(rows=8):
        assert softmax_tile_launched() == (8, 32)
    with tiles_for(device_target(CPU)):
        assert softmax_tile_launched() == DEFAULT


def test_exact_sizes_are_not_shared_and_nested_choices_inherit_nothing(tiles_file):
    target = device_target(CPU)
    tuned.store(tiles_file, target, tuned.key_of("depthwise", (28, 96, 3)), {"pixels": 4, "channels": 16})
    reload_tuned_tiles()
    assert depthwise(target, 30, 96, 3)[:3] == (4, 16, 3)
    assert depthwise(target, 28, 128, 3).pixels != 4
    assert depthwise(target, 28, 96, 4).pixels != 4
    assert depthwise_weight_grad(target, 64, 28, 96, 3, 3).pixels != 4


def test_the_file_is_read_once(tiles_file):
    write(tiles_file, document(entry(), entry(rows=8, problem=PROBLEM | {"count": 256})))
    assert softmax_tile_launched() == (4, 32)
    tiles_file.unlink()
    assert softmax_tile_launched((200, 60)) == (8, 32)


def test_import_reads_nothing_and_operators_write_nothing(tiles_file):
    write(tiles_file, "damaged")
    script = f"""
import pathlib, sys, torch, tilewright as tw
pathlib.Path({str(tiles_file)!r}).unlink()
tw.ops.softmax(torch.randn(100, 60), 1)
print([name for name in sys.modules if name.startswith("tilewright.bench")])
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert finished.stdout == "[]\n"
    assert "Tilewright" not in finished.stderr
    assert os.listdir(tiles_file.parent) == []


def test_the_file_is_in_the_cache_folder_unless_moved_or_switched_off(tiles_file, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tiles_file.parent))
    monkeypatch.setenv("HOME", "/home/someone")
    for value, expected in {"": tiles_file, "~/t.json": "/home/someone/t.json", " OFF": None, "0": None}.items():
        monkeypatch.setenv("TILEWRIGHT_TILES", value)
        assert str(tuned_file.location()) == str(expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_is_read(tiles_file, encoding):
    edited = {"note": "mine", "winners": [entry(problem=PROBLEM | {"count": 100}, note="fast")], "version": 1}
    write(tiles_file, json.dumps(edited, indent=4).replace("\n", "\r\n").encode(encoding))
    assert softmax_tile_launched() == (4, 32)


def warnings_while_launching(expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert softmax_tile_launched() == expected
        softmax_tile_launched((300, 60))
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param('{"version": 1, "winners": [', "not JSON", id="cut short"),
        pytest.param(b"\x80\x81\x82", "not JSON", id="binary"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "must be an object"),
        ('{"winners": []}', "must be an object"),
        ('{"version": 1, "winners": {}}', "must be an object"),
        ('{"version": 2, "tiles": []}', "its version is 2"),
    ],
)
def test_an_unreadable_file_warns_once_and_is_never_overwritten(tiles_file, content, reason):
    write(tiles_file, content)
    before, target = tiles_file.read_bytes(), device_target(CPU)
    (warning,) = warnings_while_launching(DEFAULT)
    assert reason in warning
    assert str(tiles_file) in warning
    with pytest.raises(TunedTilesError, match=reason):
        tuned.store(tiles_file, target, tuned.key_of("update_tile", ()), None)
    with pytest.raises(TunedTilesError, match=reason):
        tuned.forget(tiles_file, target)
    assert tiles_file.read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rows": 3}, "rows=3, and the legal values are 1, 2, 4"),
        ({"rows": 0}, "rows=0"),
        ({"rows": 4.0}, "rows=4.0"),
        ({"rows": True}, "rows=True"),
        ({"rows": "4"}, "rows='4'"),
        ({"rows": 512, "columns": 16384}, "does not fit"),
        ({"tile": {"rows": 4}}, "must have the fields rows, columns"),
        ({"tile": [4, 32]}, "an entry must have"),
        ({"hardware": None}, "an entry must have"),
        ({"choice": "retired"}, "no tunable choice 'retired'"),
        ({"problem": {"length": 64}}, "must have the fields length, count"),
        ({"problem": PROBLEM | {"count": [128]}}, "count=[128]"),
        ({"problem": PROBLEM | {"interleaved": "no"}}, "interleaved='no'"),
    ],
)
def test_a_bad_entry_warns_once_and_affects_no_other(tiles_file, changes, reason):
    write(tiles_file, document(entry(**changes), 7, entry(rows=8, problem=PROBLEM | {"count": 256})))
    (warning,) = warnings_while_launching(DEFAULT)
    assert reason in warning
    assert "ignores 2 of" in warning
    assert softmax_tile_launched((200, 60)) == (8, 32)


def test_writers_merge(tiles_file):
    """Each opens the lock for itself, as processes would."""
    strangers = [entry(hardware="another"), entry(choice="newer"), "a note"]
    write(tiles_file, document(*strangers, entry(rows=2)))
    keys = [tuned.key_of("softmax_tile", (64, 2**bits, False, False)) for bits in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: tuned.store(tiles_file, device_target(CPU), key, entry()["tile"]), keys))
    assert stored(tiles_file)[:3] == strangers
    found = sorted(stored(tiles_file)[3:], key=lambda each: each["problem"]["count"])
    assert found == [entry(problem=PROBLEM | {"count": 2**bits}) for bits in range(24)]


def test_a_linked_file_stays_linked(tiles_file, tmp_path):
    write(shared := tmp_path / "shared.json", "")
    tiles_file.parent.mkdir()
    tiles_file.symlink_to(shared)
    tuned.store(tiles_file, device_target(CPU), tuned.key_of("softmax_tile", PROBLEM.values()), entry()["tile"])
    assert stored(shared) == [entry()]


def test_a_card_is_known_by_its_name_and_size(tiles_file, monkeypatch):
    card = SimpleNamespace(
        name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232_448
    )
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: card}.get)
    monkeypatch.setattr(targets, "_gpu", targets._gpu.__wrapped__)
    h100 = device_target(torch.device("cuda:1"))
    assert h100 == replace(GPU_TARGETS["sm_90"], hardware="NVIDIA H100, sm_90, 132 multiprocessors")

    problem = (1, 4096, 4096, 4096, torch.bfloat16, False, True)
    tile = {"m": 64, "n": 128, "k": 64, "splits": 1, "warps": 4, "stages": 5, "persistent": True}
    tuned.store(tiles_file, h100, tuned.key_of("gemm", problem), tile)
    reload_tuned_tiles()
    assert gemm(h100, *problem)._asdict() == tile
    assert gemm(GPU_TARGETS["sm_90"], *problem).m == gemm(h100, *problem[:4], torch.float16, False, True).m == 128


@pytest.mark.parametrize("old", stored(RELEASED), ids=lambda old: f"{old['choice']} on {old['hardware']}")
def test_every_tile_that_the_release_stored_is_used(tiles_file, old):
    write(tiles_file, RELEASED.read_bytes())
    target = replace(RELEASED_TARGETS[old["hardware"]], hardware=old["hardware"])
    key, fields = tuned.parse(old, target)
    assert list(fields.values()) == list(old["tile"].values())
    choice, problem = TUNABLE_CHOICES[key.choice], dict(key.problem).values()
    assert choice(target, *problem) == choice.default(target, *problem)._replace(**fields)
    assert choice(target, *problem) != choice.default(target, *problem)


def test_an_entry_with_old_names_is_read_and_replaced(tiles_file, monkeypatch):
    renaming = tuned.Renaming("softmax_tile", parameters={"size": "length"}, fields={"height": "rows"})
    monkeypatch.setitem(tuned.RENAMED, "old_softmax", renaming)
    problem = {"size" if name == "length" else name: value for name, value in PROBLEM.items()}
    write(tiles_file, document(entry(choice="old_softmax", problem=problem, tile={"height": 4, "columns": 32})))
    assert softmax_tile_launched() == (4, 32)
    tuned.store(tiles_file, device_target(CPU), tuned.key_of("softmax_tile", PROBLEM.values()), entry(rows=8)["tile"])
    assert stored(tiles_file) == [entry(rows=8)]


def test_two_choices_cannot_share_a_name():
    def gemm(target):
        return ()

    with pytest.raises(ValueError, match="also has a gemm"):
        tunable(softmax_tile.space)(gemm)
