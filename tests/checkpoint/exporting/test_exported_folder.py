import itertools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.support import assert_identical, saved, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def original(folder, files, weights=None):
    fill(folder, files)
    save_file(weights or tensors(a=2), folder / "model.safetensors")
    return folder


def everything(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def texts(folder):
    return {name: data.decode() for name, data in everything(folder).items() if data and name != "model.safetensors"}


def export(path, like, model=None, **options):
    return FlexCheckpoint(path).export(model or tensors(a=2), like=like, **options)


FIRST = {"config.json": '{"act": "gelu"}', "source.spm": "1", "old/part.txt": "1", "same.txt": "same"}
SECOND = {"config.json": '{"act": "relu"}', "source.spm": "2", "new/part.txt": "2", "same.txt": "same"}


@pytest.fixture
def out(tmp_path):
    """An export of the first original, with a file of the user's."""
    original(tmp_path / "second", SECOND)
    export(tmp_path / "out", original(tmp_path / "first", FIRST))
    fill(tmp_path / "out", {"notes.txt": "mine"})
    return tmp_path / "out"


@pytest.mark.parametrize("named", ["", "model.safetensors"])
def test_all_other_files_come_along_but_no_old_weights(tmp_path, named):
    kept = ["source.spm", ".gitattributes", "model.py", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    kept = dict.fromkeys([*kept, "colbert_linear.pt", "training_args.bin", "config.json"], "{}")
    stale = "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model.fp16.safetensors 64.tflite q4.gguf "
    stale += "pytorch_model.bin.index.json pytorch_model-00001-of-00002.bin onnx/config.json openvino/a.xml .git/HEAD "
    stale += "original/consolidated.00.pth checkpoint-500/model.safetensors .cache/huggingface/a adapter_config.json"
    blobs = original(tmp_path / "blobs", kept | dict.fromkeys(stale.split(), "old"))
    shutil.copytree(blobs, snapshot := tmp_path / "snapshot", copy_function=os.symlink)
    (snapshot / "1_Pooling" / "loop").symlink_to(snapshot)
    export(tmp_path / "out", snapshot / named)
    shutil.rmtree(blobs)
    assert texts(tmp_path / "out") == kept


def test_a_broken_link_in_the_original_is_refused(tmp_path):
    (original(tmp_path / "like", FIRST) / "vocab.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(CheckpointError, match=r"vocab\.txt is a link to a file that is missing"):
        export(tmp_path / "out", tmp_path / "like")


def test_exports_inside_their_original_do_not_copy_each_other(tmp_path):
    like = original(tmp_path, FIRST)
    for name in ("one", "two", "one"):
        assert texts(export(like / "exports" / name, like).parent) == FIRST


def test_only_the_users_files_come_along_from_a_checkpoint_of_ours(tmp_path):
    like = saved(tmp_path, tensors(a=2), extra={"epoch": 1})
    fill(like.path, {"vocab.txt": "a"})
    assert everything(export(tmp_path / "out", like).parent).keys() == {"model.safetensors", "vocab.txt"}


def test_an_export_replaces_an_earlier_one_and_nothing_else(out):
    assert_identical(load_file(export(out, out.parent / "second", model := tensors(a=2))), model)
    assert texts(out) == SECOND | {"notes.txt": "mine"}
    assert not (out / "old").exists()


def test_files_that_the_user_wrote_or_changed_stay(out):
    fill(out, mine := {"source.spm": "with added tokens", "new/part.txt": "2"})
    export(out, out.parent / "first")
    before = everything(out)
    with pytest.raises(CheckpointError, match=r"'source\.spm' was changed"):
        export(out, out.parent / "second")
    assert everything(out) == before and mine.items() <= texts(out).items()
    (out / "source.spm").unlink()
    export(out, out.parent / "second")
    export(out, out.parent / "first")
    assert texts(out) == FIRST | {"notes.txt": "mine", "new/part.txt": "2"}


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "pytorch_model.bin"])
def test_a_file_of_the_users_that_would_mislead_a_loader_is_refused(out, name):
    fill(out, {name: "{}"})
    before = everything(out)
    with pytest.raises(CheckpointError, match="new folder"):
        export(out, out.parent / "first")
    assert everything(out) == before


def test_the_weights_of_a_folder_are_not_replaced_alone(out):
    with pytest.raises(CheckpointError, match="part of an exported folder"):
        export(out / "model.safetensors", out.parent / "second")


def test_an_export_that_lists_no_files_is_replaced_only_if_they_match(out):
    (out / "model.safetensors").unlink()
    export(out / "model.safetensors", out.parent / "first")
    with pytest.raises(CheckpointError, match=r"'source\.spm' differs"):
        export(out, out.parent / "second")
    export(out, out.parent / "first")
    export(out, out.parent / "second")
    assert texts(out) == SECOND | {"notes.txt": "mine"}


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interruption_at_any_rename_leaves_the_earlier_export(out, monkeypatch, is_killed):
    before, replace = everything(out), os.replace

    def interrupting(moment):
        calls = itertools.count()

        def counted(*paths):
            # A killed process undoes nothing.
            if (call := next(calls)) == moment or (is_killed and call > moment):
                raise KeyboardInterrupt
            replace(*paths)

        return counted

    for moment in itertools.count():
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", interrupting(moment))
            try:
                export(out, out.parent / "second")
                break
            except KeyboardInterrupt:
                pass
        if is_killed:
            assert not (out / "model.safetensors").exists() or before.items() <= everything(out).items()
            with pytest.raises(CheckpointError, match="is a source"):
                fill(out, {"adapter_model.safetensors": "in the way"})
                export(out, out.parent / "second")
            (out / "adapter_model.safetensors").unlink()
        assert everything(out) == before
    assert moment > 8
    assert texts(out) == SECOND | {"notes.txt": "mine"}


def grown(tmp_path, config, **shapes):
    like = original(tmp_path / "like", {"config.json": json.dumps(config)}, tensors(wte=(6, 2), **shapes))
    file = export(tmp_path / "out", like, tensors(wte=(9, 2), **shapes), rules="wte -> wte, resize=0")
    return json.loads(file.with_name("config.json").read_text())


def test_the_vocabulary_follows_added_rows(tmp_path):
    config = {"model_type": "a", "pad_token_id": 6, "vocab_size": 6, "text_config": {"vocab_size": 6}}
    assert grown(tmp_path, config) == config | {"vocab_size": 9, "text_config": {"vocab_size": 9}}


@pytest.mark.parametrize(
    ("fields", "shapes", "cause"),
    [
        ({"n_layer": 6}, {}, "no field is known"),
        ({"vocab_size": 6, "n_inner": 6}, {}, "could be any of"),
        ({"vocab_size": 6}, {"head": (6, 2)}, "'head' did not"),
        ({"num_classes": 6, "label_names": list("abcdef")}, {}, "names the old rows"),
    ],
)
def test_a_size_that_cannot_be_followed_is_refused(tmp_path, fields, shapes, cause):
    with pytest.raises(CheckpointError, match=cause):
        grown(tmp_path, {"model_type": "a"} | fields, **shapes)


def test_what_the_originals_configuration_cannot_describe_is_refused(tmp_path):
    like = original(tmp_path / "like", {"config.json": '{"model_type": "a", "act": "gelu"}'})
    with pytest.raises(CheckpointError, match=r"only the model has 'head'.*skip="):
        export(tmp_path / "out", like, tensors(a=2, head=2), rules="_ -> head")
    model = torch.nn.ParameterDict(tensors(a=2))
    vars(model)["config"] = {"act": "relu"}
    with pytest.raises(CheckpointError, match="'act' is 'relu' in the model's config, and 'gelu'"):
        export(tmp_path / "out", like, model)


def test_a_quantized_original_takes_no_plain_weights(tmp_path):
    stored = {"a": torch.ones(2).to(torch.float8_e4m3fn)}
    like = original(tmp_path / "like", {"config.json": '{"quantization_config": {"bits": 8}}'}, stored)
    with pytest.raises(CheckpointError, match="'a' is quantized in the original"):
        export(tmp_path / "out", like)
    assert load_file(export(tmp_path / "out", like, stored, dtype=torch.float32))["a"].dtype == torch.float8_e4m3fn
