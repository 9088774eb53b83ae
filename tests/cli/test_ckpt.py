import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.support import assert_identical, flip_byte, module_of, saved, take_steps, tensors
from tilewright.checkpoint import FlexCheckpoint


@pytest.fixture
def run(tmp_path):
    model = module_of(tensors(q=(2, 3), k=(2, 3)))
    optimizer = take_steps(torch.optim.AdamW(model.parameters(), lr=0.25))
    return model, optimizer, saved(tmp_path, model, optimizer, rng=True, extra={"epoch": 3})


@pytest.fixture
def rules(tmp_path):
    (file := tmp_path / "merge.rules").write_text("q, k -> qk, axis=0\r\n", encoding="utf-8-sig")
    return file


def test_inspect_lists_weights_and_state_apart(tilewright, run):
    lines = tilewright("ckpt", "inspect", run[2].path).out.splitlines()
    assert "2 weights with 12 elements" in lines[0]
    assert ["optimizer", "0", "q", "exp_avg", "float32", "[2,", "3]"] in [line.split() for line in lines]
    listing = json.loads(tilewright("ckpt", "inspect", run[2].path, "--json", "--weights-only").out)
    assert [(row["key"], row["shape"]) for row in listing["entries"]] == [("q", [2, 3]), ("k", [2, 3])]


def test_keys_stay_text(tilewright, tmp_path):
    save_file({"[bold]a\x1b[2J": torch.zeros(1)}, tmp_path / "a.safetensors")
    assert "[bold]a\\x1b[2J" in tilewright("ckpt", "inspect", tmp_path / "a.safetensors").out


def test_verify_names_the_damaged_file(tilewright, run):
    assert tilewright("ckpt", "verify", run[2].path).status == 0
    flip_byte(file := next(run[2].path.glob("optimizer*")))
    outcome = tilewright("ckpt", "verify", run[2].path)
    assert outcome.status == 1
    assert file.name in outcome.out


def test_diff_finds_each_kind_of_difference(tilewright, run, tmp_path):
    model, optimizer, checkpoint = run
    assert tilewright("ckpt", "diff", checkpoint.path, checkpoint.path).status == 0
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.state[model.k]["step"] += 2
    model.register_buffer("new", torch.zeros(1))
    FlexCheckpoint(tmp_path / "b").save(model, optimizer, rng=True, extra={"epoch": 4})
    outcome = tilewright("ckpt", "diff", checkpoint.path, tmp_path / "b", "--json")
    assert outcome.status == 1
    assert [tuple(row.values()) for row in json.loads(outcome.out)["differences"]] == [
        ("groups 0", "0", "", "differs in lr"),
        ("optimizer 0", "k", "step", "values differ by up to 2"),
        ("extra", "", "", "differs in epoch"),
        ("weights", "new", "", "only in the second"),
    ]


def test_convert_carries_everything_through_the_rules(tilewright, run, rules, tmp_path):
    source, source_optimizer, checkpoint = run
    command = ("ckpt", "convert", checkpoint.path, tmp_path / "merged", "--rules", rules)
    assert "q, k" in tilewright(*command, "--dry-run").out
    assert not (tmp_path / "merged").exists()
    assert tilewright(*command).status == 0
    model = module_of(tensors(qk=(4, 3)))
    optimizer = torch.optim.AdamW(model.parameters())
    assert FlexCheckpoint(tmp_path / "merged").load(model, optimizer, rng=True).extra == {"epoch": 3}
    moments = torch.cat([state["exp_avg"] for state in source_optimizer.state.values()])
    assert_identical([model.qk, optimizer.state[model.qk]["exp_avg"]], [torch.cat([source.q, source.k]), moments])
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert "--overwrite" in tilewright(*command).err
    assert tilewright(*command, "--overwrite").status == 0


def test_convert_reads_a_torch_file_and_writes_safetensors(tilewright, run, rules, tmp_path):
    model, optimizer, checkpoint = run
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := tmp_path / "a.pt")
    assert "only the weights" in tilewright("ckpt", "convert", file, tmp_path / "a.safetensors", "--rules", rules).out
    assert_identical(load_file(tmp_path / "a.safetensors"), {"qk": torch.cat([model.q, model.k])})
    assert "--param-names, " in tilewright("ckpt", "convert", file, tmp_path / "whole").err
    (tmp_path / "names").write_text("q\r\nk\r\n\r\n", encoding="utf-16")
    assert tilewright("ckpt", "convert", file, tmp_path / "whole", "--param-names", tmp_path / "names").status == 0
    rows = json.loads(tilewright("ckpt", "diff", tmp_path / "whole", checkpoint.path, "--json").out)["differences"]
    assert [row["section"] for row in rows] == ["rng", "extra"]


def test_convert_refuses_bad_rules_and_damage(tilewright, run, rules, tmp_path):
    command = ("ckpt", "convert", run[2].path, tmp_path / "out", "--rules", rules)
    flip_byte(next(run[2].path.glob("weights*")))
    assert "damaged" in tilewright(*command).err
    rules.write_text("q -> q, resize=0, sizes=[9]")
    assert tilewright(*command, "--dry-run").status == 1
    assert "only a model has values" in tilewright(*command).err
    assert not FlexCheckpoint(tmp_path / "out").exists()


@pytest.mark.parametrize("fresh", ["q", "twin"])
def test_convert_resets_one_of_two_copies(tilewright, run, tmp_path, fresh):
    (rules := tmp_path / "copy.rules").write_text("q -> q, twin, copy")
    outcome = tilewright("ckpt", "convert", run[2].path, tmp_path / "out", "--rules", rules, "--reset-state", fresh)
    assert outcome.status == 0
    model = module_of(tensors(q=(2, 3), k=(2, 3), twin=(2, 3)))
    assert FlexCheckpoint(tmp_path / "out").load(model, torch.optim.AdamW(model.parameters())).fresh == [fresh]
    assert_identical([model.q, model.twin], [run[0].q, run[0].q])
