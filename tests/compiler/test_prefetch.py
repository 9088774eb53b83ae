import torch
import triton
import triton.language as tl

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
