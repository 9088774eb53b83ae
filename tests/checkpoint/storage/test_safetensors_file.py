import json
import os
import warnings

import pytest
import safetensors.torch
import torch

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.safetensors_file import DTYPES, read_safetensors, write_safetensors
from tilewright.checkpoint.values import Held, Patchwork, Piece, Values, same_bits


def assorted():
    tensors = {code: torch.randint(0, 2, (3, 16), dtype=torch.uint8).view(dtype) for code, dtype in DTYPES.items()}
    return tensors | {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'é "x"\n': torch.arange(5)}


def raw_file(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_the_library_reads_what_we_write(tmp_path):
    tensors = assorted() | {
        "slabs": torch.randn(1000, 2500).t(),
        "conjugate": torch.randn(3, dtype=torch.cfloat).conj(),
    }
    write_safetensors(tmp_path / "a", {key: Held(x) for key, x in tensors.items()}, {"format": "pt"})
    loaded = safetensors.torch.load_file(tmp_path / "a")
    assert loaded.keys() == tensors.keys()
    assert all(same_bits(loaded[key], x) for key, x in tensors.items())
    (tmp_path / "plain").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_we_read_what_the_library_writes(tmp_path):
    tensors = assorted()
    safetensors.torch.save_file(tensors, tmp_path / "a", {"note": "x"})
    with warnings.catch_warnings(action="error"):
        loaded, metadata = read_safetensors(tmp_path / "a")
        assert all(same_bits(loaded[key].read(), x) for key, x in tensors.items())
    assert metadata == {"note": "x"}
    assert loaded["F32"].read().data_ptr() == loaded["F32"].read().data_ptr()


def test_misaligned_tensors(tmp_path):
    x = torch.randn(4, 3)
    header = {"a": entry("U8", [1], 0, 1), "x": entry("F32", [4, 3], 1, 49), "s": entry("F32", [], 49, 53)}
    tensors, _ = read_safetensors(raw_file(tmp_path / "a", header, b"\0" + x.numpy().tobytes() + b"\0\0\x80\x3f"))
    assert torch.equal(tensors["x"].read(Box((1, 1), (2, 2))), x[1:3, 1:])
    assert tensors["s"].read().item() == 1


def test_mapped_files_hold_no_descriptor_and_views_outlive_them(tmp_path):
    path = raw_file(tmp_path / "a", {"x": entry("U8", [1], 0, 1)}, b"\7")
    before = len(os.listdir("/proc/self/fd"))
    views = [read_safetensors(path)[0]["x"].read() for _ in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert torch.cat(views).tolist() == [7] * 2000


@pytest.mark.parametrize(
    "header",
    [
        b"{",
        b"[" * 100_000,
        b'{"x":1,"x":2}',
        [],
        {"__metadata__": {"a": 1}},
        {"x": entry("F32", [-1], 0, 4)},
        {"x": entry("F7", [1], 0, 4)},
        {"x": entry("F4", [8, 1], 0, 4)},
        {"x": entry("F32", [2], 0, 4)},
        {"x": entry("F32", [2], 0, 8)},
        {"x": entry("U8", [2], 0, 2)},
        {"x": entry("F32", [1], 0, 4), "y": entry("F32", [1], 0, 4)},
    ],
    ids=range(12),
)
def test_bad_headers(tmp_path, header):
    with pytest.raises(CheckpointError, match="/a is not a valid safetensors file"):
        read_safetensors(raw_file(tmp_path / "a", header, bytes(4)))


def test_things_that_are_not_safetensors_files(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("empty", "cut short"), ("pipe", "regular"), ("no", "missing"), (".", "dir")]:
        with pytest.raises(CheckpointError, match=message):
            read_safetensors(tmp_path / name)


def test_a_file_that_changes_after_its_header_was_read(tmp_path):
    write_safetensors(tmp_path / "a", {"x": Held(torch.ones(4))}, {})
    tensors, _ = read_safetensors(tmp_path / "a")
    write_safetensors(tmp_path / "a", {"x": Held(torch.ones(2))}, {})
    with pytest.raises(CheckpointError, match="changed"):
        tensors["x"].read()


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    class Damaged(Values):
        def pieces(self, box):
            yield Piece(box, lambda: torch.ones(box.size), [self.check])

        def check(self):
            raise CheckpointError("damaged")

    (tmp_path / "a").write_text("old")
    one, wide = Held(torch.ones(1)), Held(torch.ones(1, dtype=torch.complex128))
    for tensors in [{"x": Damaged((2,), torch.float32)}, {"__metadata__": one}, {"\ud800": one}, {"x": wide}]:
        with pytest.raises(CheckpointError):
            write_safetensors(tmp_path / "a", tensors, {})
        assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_empty_and_pieced_float4_tensors(tmp_path):
    packed = torch.arange(4, dtype=torch.uint8).view(2, 2).view(torch.float4_e2m1fn_x2)
    halves = Patchwork.of_shards((2, 2), packed.dtype, [((0, 0), Held(packed[:1])), ((1, 0), Held(packed[1:]))])
    write_safetensors(tmp_path / "a", {"empty": Held(packed[:0]), "halves": halves}, {})
    tensors, _ = read_safetensors(tmp_path / "a")
    assert same_bits(tensors["empty"].read(), packed[:0])
    assert same_bits(tensors["halves"].read(), packed)
