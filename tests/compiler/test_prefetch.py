import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import guarded
from tilewright.runtime.launch import checked_mode, launch


@triton.jit
def copy_row(out_ptr, x_ptr, row_ptr):
    row = tl.program_id(0)
    if row_ptr is not None:
        row = tl.load(row_ptr)
    offs = row * 256 + tl.arange(0, 256)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs))


def test_memory_is_fetched_ahead_of_a_stream_but_not_of_a_lookup(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    for name, row in {"stream": None, "lookup": torch.zeros(1, dtype=torch.int32)}.items():
        monkeypatch.setenv("TILEWRIGHT_DUMP_DIR", str(tmp_path / name))
        x, out = torch.randn(256), torch.zeros(256)
        with checked_mode(False):
            launch(copy_row, (1,), out, x, row)
        assert torch.equal(out, x)
        assert ("streamed(" in next((tmp_path / name).glob("copy_row*")).read_text()) == (row is None)


@triton.jit(do_not_specialize=["count", "valid"])
def sum_named_rows(out_ptr, table_ptr, ids_ptr, order_ptr, count, valid):
    total = tl.zeros([64], tl.float32)
    for place in range(count):
        position = place if order_ptr is None else tl.load(order_ptr + place)
        row = tl.load(ids_ptr + position, place < valid, 0)
        total += tl.load(table_ptr + row * 64 + tl.arange(0, 64))
    tl.store(out_ptr + tl.arange(0, 64), total)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_loop_asks_for_the_rows_of_later_turns_and_never_reads_past_its_indices(is_ordered, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DUMP_DIR", str(tmp_path))
    table, out = torch.randint(9, (50, 64)).float(), torch.empty(64)
    for count in (1, 15, 700):
        ids, order = torch.randint(50, (count,)), guarded(torch.randperm(count)) if is_ordered else None
        with checked_mode(False):
            launch(sum_named_rows, (1,), out, table, guarded(ids), order, count, count)
        assert torch.equal(out, table[ids].sum(0))
    # The masked turns lie on the inaccessible page.
    with checked_mode(False):
        launch(sum_named_rows, (1,), out, table, guarded(ids), None, count + 40, count)
    assert torch.equal(out, table[ids].sum(0) + 40 * table[0])
    assert all("__builtin_prefetch" in file.read_text() for file in tmp_path.glob("sum_named_rows*"))
