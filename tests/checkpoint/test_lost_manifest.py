import pytest
from safetensors.torch import save_file

from tests.checkpoint.support import assert_identical, refused, saved, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("text", [None, "", "{}", "notes", '{"name": "run"}', "[1]", '{"weight_map": {"w": "x"}}'])
def test_our_folder_is_never_read_as_loose_files(tmp_path, text, beside):
    checkpoint = saved(tmp_path, tensors(w=3))
    manifest = checkpoint.path / "manifest.json"
    manifest.unlink()
    if text is not None:
        manifest.write_text(text)
    if beside:
        save_file(tensors(w=3), checkpoint.path / "model.safetensors")
    assert checkpoint.exists()
    for path in (checkpoint, manifest):
        assert "manifest.json" in refused(FlexCheckpoint(path), tensors(w=3))


@pytest.mark.parametrize("text", ['{"name": "run"}', "My notes on this run"])
def test_a_save_destroys_neither_a_strangers_manifest_nor_unlisted_files(tmp_path, text):
    checkpoint = saved(tmp_path, tensors(w=3))
    (manifest := checkpoint.path / "manifest.json").write_text(text)
    before = {file: file.read_bytes() for file in checkpoint.path.iterdir()}
    with pytest.raises(CheckpointError, match="did not write"):
        checkpoint.save(tensors(w=3))
    assert {file: file.read_bytes() for file in checkpoint.path.iterdir()} == before
    manifest.unlink()
    checkpoint.save(new := tensors(w=3))
    checkpoint.load(target := tensors(w=3))
    assert_identical(target, new)
    assert all(file.read_bytes() == data for file, data in before.items() if file != manifest)
