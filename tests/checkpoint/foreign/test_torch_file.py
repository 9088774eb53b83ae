import zipfile

import pytest
import torch

from tests.checkpoint.support import assert_identical, flip_byte, refused, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.foreign import Hints, read_foreign
from tilewright.checkpoint.foreign.archive import Archive
from tilewright.checkpoint.inspection import find_damage, has_checksums
from tilewright.checkpoint.values import same_bits


def rezip(file, method=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(file) as old:
        records = {name: old.read(name) for name in old.namelist() if not name.endswith("/")}
    with zipfile.ZipFile(file, "w", method) as new:
        new.mkdir(file.stem)
        for name, data in reversed(records.items()):
            new.writestr(name, change(name, data))


def spoil(file, tensor):
    flip_byte(file, file.read_bytes().index(tensor.numpy().tobytes()))


def views():
    x, z = torch.randn(4, 6), torch.randn(3, 2, dtype=torch.complex64)
    return {
        "x": x,
        "slice": x[1:, 1::2].t(),
        "expanded": x[0].expand(2, 6),
        "scalar": x[2, 3],
        "empty": x[:0],
        "conjugate": z.conj(),
        "negative": z.clone().conj()._neg_view(),
        "long": torch.arange(5),
        "bool": x > 0,
        "half": x.bfloat16(),
    }


@pytest.mark.parametrize(
    "method", [None, "legacy", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_every_view_reads_as_it_was_saved(tmp_path, method):
    stored, file = views(), tmp_path / "a.pt"
    if method != "legacy":
        stored |= {"fp8": stored["x"].to(torch.float8_e4m3fn), "u16": torch.arange(4).to(torch.uint16)[1:]}
    torch.save(stored, file, _use_new_zipfile_serialization=method != "legacy")
    if isinstance(method, int):
        rezip(file, method)
    weights = read_foreign(file, Hints()).weights
    assert [key for key, x in stored.items() if not same_bits(weights[key].read(), x)] == []
    assert torch.equal(weights["slice"].read(Box((1, 1), (2, 2))), stored["slice"][1:, 1:])


@pytest.mark.filterwarnings("ignore")
def test_sparse_quantized_and_nested_tensors(tmp_path):
    x = torch.randn(3, 4).relu()
    special = [
        x.to_sparse(),
        x.to_sparse_csr(),
        torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)[1:],
        torch.quantize_per_channel(x, torch.rand(3) + 0.1, torch.zeros(3).long(), 0, torch.qint8),
    ]
    torch.save({"model": {"w": x}, "all": special, "nested": torch.nested.nested_tensor([x, x[1:]])}, tmp_path / "a.pt")
    extra = FlexCheckpoint(tmp_path / "a.pt").extra()
    assert_identical(extra["all"], special)
    assert_identical(extra["nested"].unbind(), (x, x[1:]))


def test_a_big_endian_file(tmp_path):
    stored, file = {"a": torch.randn(2, 3).t(), "b": torch.randn(2, dtype=torch.complex64)}, tmp_path / "a.pt"

    def swapped(name, data):
        if "/data/" in name:
            return b"".join(data[start : start + 4][::-1] for start in range(0, len(data), 4))
        return b"big" if name.endswith("byteorder") else data

    torch.save(stored, file)
    rezip(file, change=swapped)
    assert_identical(torch.load(file), stored)
    assert_identical({key: each.read() for key, each in read_foreign(file, Hints()).weights.items()}, stored)
    rezip(file, change=lambda name, data: b"middle" if name.endswith("byteorder") else data)
    assert "unknown byte order" in refused(FlexCheckpoint(file), stored)


def test_a_flipped_bit_is_found_where_it_is_read(tmp_path):
    stored, target, file = tensors(a=9, b=9), tensors(a=9, b=9), tmp_path / "a.pt"
    torch.save(stored, file)
    assert has_checksums(file, Hints())
    spoil(file, stored["b"])
    assert "checksum" in refused(FlexCheckpoint(file), target)
    assert len(find_damage(file, Hints(), weights_only=False)) == 1
    FlexCheckpoint(file).load(target, skip="b")
    FlexCheckpoint(file).load(target, verify=False)
    assert (target["b"] != stored["b"]).sum() == 1


def test_a_changed_pickle_is_found(tmp_path):
    torch.save({"model": tensors(a=2), "note": "abcd"}, file := tmp_path / "a.pt")
    flip_byte(file, file.read_bytes().index(b"abcd"))
    assert "'data.pkl'" in refused(FlexCheckpoint(file), tensors(a=2))


def test_a_plan_reads_no_tensor(tmp_path, monkeypatch):
    torch.save(tensors(a=9), file := tmp_path / "a.pt")
    names, read = set(), Archive.read
    monkeypatch.setattr(Archive, "read", lambda self, name: names.add(name) or read(self, name))
    assert FlexCheckpoint(file).plan(tensors(a=9)).problems == []
    assert names == {"byteorder", "data.pkl"}


def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(stored := tensors(a=9), file := tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    FlexCheckpoint(file).load(target := tensors(a=9))
    assert_identical(target, stored)
    assert find_damage(file, Hints(), weights_only=False) == []
    assert not has_checksums(file, Hints())


def test_verifying_needs_no_names_and_reaches_the_optimizer(tmp_path, trained):
    model, optimizer = trained
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := tmp_path / "a.pt")
    assert find_damage(file, Hints(), weights_only=False) == []
    spoil(file, optimizer.state[model[0].weight]["exp_avg"])
    assert "checksum" in find_damage(file, Hints(), weights_only=False)[0]


def test_a_record_that_does_not_unpack_changes_nothing_even_unverified(tmp_path):
    torch.save({"a": torch.ones(99), "b": torch.zeros(99)}, file := tmp_path / "a.pt")
    rezip(file, zipfile.ZIP_DEFLATED)
    data = bytearray(file.read_bytes())
    data[data.index(b"a/data/1") + 8] = 0xFF
    file.write_bytes(data)
    assert "cannot read its record" in refused(FlexCheckpoint(file), tensors(a=99, b=99), verify=False)


def test_other_archives(tmp_path):
    torch.save(tensors(a=4), file := tmp_path / "a.pt")
    rezip(file, change=lambda name, data: data[:8] if "/data/" in name else data)
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.write(file, "a.pt")
    with zipfile.ZipFile(tmp_path / "c.pt", "w") as archive:
        archive.writestr("c/data.pkl", b"")
        archive.writestr("c/constants.pkl", b"")
    for name, message in [("a.pt", "does not have 16 bytes"), ("b.zip", "Unpack it"), ("c.pt", "TorchScript")]:
        with pytest.raises(CheckpointError, match=message):
            read_foreign(tmp_path / name, Hints())
