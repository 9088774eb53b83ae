import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.operators import operators_of
from tilewright.cli import main
from tilewright.recipes.errors import DataError
from tilewright.recipes.launch import train
from tilewright.recipes.settings import Dtype, Engine
from tilewright.recipes.transformer.data import generated_text, load_split
from tilewright.recipes.transformer.model import ByteTransformer
from tilewright.recipes.transformer.settings import TransformerSettings

CPU = torch.device("cpu")
TEXT = generated_text(4400)


@pytest.fixture
def small(tmp_path):
    """41 sequences to train on, so an epoch's last batch has one and rank 1 gets none."""
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT)
    return TransformerSettings(data=path, context=96, window=24, dim=32, epochs=5, lr=0.01, device="cpu")


def status_of(arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    return ending.value.code


def test_it_learns_and_follows_the_loss_of_its_dense_masked_twin(small):
    ours, theirs = train(small), train(replace(small, engine=Engine.TORCH))
    assert (ours.train_samples, ours.test_samples) == (41, 4)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)
    assert ours.metrics == pytest.approx(theirs.metrics, abs=1e-4)
    shares = torch.tensor(list(Counter(TEXT).values())) / len(TEXT)
    assert ours.metrics["bits_per_byte"] < -(shares * shares.log2()).sum() - 0.5


@pytest.mark.parametrize("engine", Engine)
def test_a_byte_reaches_only_its_window_unless_it_is_global(small, engine):
    model = ByteTransformer(replace(small, engine=engine, layers=1), CPU)
    text = torch.randint(255, (1, 96)).repeat(3, 1)
    text[1, 40] += 1
    text[2, 3] += 1
    logits = model(text)
    reached = [((each - logits[0]).abs().amax(1) > 1e-5).nonzero().flatten().tolist() for each in logits[1:]]
    assert reached == [list(range(40, 64)), list(range(3, 96))]
    assert ("sparse_attention" in operators_of(model, text)) == (engine == Engine.TILEWRIGHT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"nproc": 2, "accumulate": 2}, 1e-4), ({"compile": True}, 1e-4), ({"dtype": Dtype.BFLOAT16}, 0.03)],
    ids=["ranks", "compile", "bfloat16"],
)
def test_the_usual_options_keep_the_losses(small, changes, tolerance):
    # One batch size is one compilation.
    settings = replace(small, epochs=2, layers=1, batch_size=41 if "compile" in changes else 8)
    assert train(replace(settings, **changes)).losses == pytest.approx(train(settings).losses, abs=tolerance)


def test_the_command_saves_weights_that_either_engine_can_test(small, tmp_path, capsys):
    command = ["train", "transformer", "--data", str(small.data), "--checkpoint", str(tmp_path / "run"), "--json"]
    command += "--context 96 --window 24 --dim 32 --epochs 1 --device cpu".split()
    results = []
    for more in ([], ["--eval-only", "--engine", "torch"]):
        assert status_of([*command, *more]) == 0
        results.append(json.loads(capsys.readouterr().out)["bits_per_byte"])
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert status_of([*command, "--eval-only", "--heads", "4"]) == 1
    assert "--heads" in capsys.readouterr().err


def test_any_bytes_are_text_and_the_end_is_held_out(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes([0, 255, 128, 10, 13]))
    train_part, test_part, description = load_split(path, 2, CPU)
    batches = [[x.tolist() for x in part.batch(torch.tensor([0]))] for part in (train_part, test_part)]
    assert batches == [[[[0, 255]], [[255, 128]]], [[[128, 10]], [[10, 13]]]]
    assert description == f"{path}: 5 bytes"
    assert load_split(path, 1, CPU)[2] == description
    path.write_bytes(b"x" * 20)
    assert load_split(path, 8, CPU)[2].endswith("too few for a sequence: 3")
    assert load_split(None, 512, CPU)[2] == "generated stories: 200,000 bytes"


@pytest.mark.parametrize(
    ("name", "message"),
    [("empty", "is empty"), ("short", "16 bytes .* take 17"), ("missing", "No such file"), (".", "is a folder")],
)
def test_a_bad_file_is_named(tmp_path, name, message):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_bytes(b"x" * 16)
    with pytest.raises(DataError, match=message) as raised:
        load_split(tmp_path / name, 8, CPU)
    assert str(tmp_path / name) in str(raised.value)


@pytest.mark.parametrize("option", [{"heads": 0}, {"dim": 30}, {"window": 0}, {"global_tokens": 513}], ids=str)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=f"--{next(iter(option)).replace('_', '-')} must be"):
        TransformerSettings(**option)
