"""Messages name flags, and show users' text as text."""

import json
import logging
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint.support import module_of, saved, take_steps, tensors
from tilewright.checkpoint.errors import refusal
from tilewright.cli import train_command
from tilewright.common.errors import CompileError

NAME, SHOWN = "a\x1b[31m\r\n  b\x9b", r"a\x1b[31m\r\n  b\x9b"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "ckpt inspect {}",
        "ckpt verify {}.gone",
        "ckpt diff {} good",
        "ckpt convert good {}.pt",
        "ckpt convert good {}/inside",
        "ckpt convert good {}.safetensors",
        "ckpt convert good out --rules {}.gone",
        "ckpt inspect good {}",
        "ckpt inspect --{}",
        "ckpt {}",
        "bench {}",
        "bench --dtype {}",
        "bench gemm --plot {}",
        "tune --matmul {}",
        "train mnist --data {}.gone",
    ],
)
def test_a_name_stays_text(tilewright, tmp_path, command):
    (tmp_path / NAME).write_bytes(b"junk" * 9)
    save_file(tensors(a=1), "good")
    _, out, err = tilewright(*(word.format(NAME) for word in command.split()))
    assert (out + err).replace("\n", "").isprintable()
    assert SHOWN in (out + err).replace(r"\x0a", r"\n").replace(r"\x0d", r"\r")


@pytest.mark.parametrize("flag", ["--show", "--forget"])
def test_the_file_of_tuned_tiles_stays_text(tilewright, tmp_path, monkeypatch, flag):
    monkeypatch.setenv("TILEWRIGHT_TILES", str(tmp_path / NAME))
    assert SHOWN in tilewright("tune", flag).out


def test_our_own_lines_stay_lines(tilewright, monkeypatch):
    def lines(error):
        monkeypatch.setattr(train_command, "_run", Mock(side_effect=error))
        return tilewright("train", "mnist").err.splitlines()

    listed = lines(refusal(f"Cannot read {NAME}", [f"{NAME} is cut"] * 52))
    assert listed == [f"tilewright: Cannot read {SHOWN}:", *[f"  {SHOWN} is cut"] * 50, "  and 2 more"]
    assert lines(CompileError("cc failed:\nline 1\x1b")) == ["tilewright: cc failed:", r"line 1\x1b"]
    assert "\nCommands:\n" in tilewright("ckpt").err


def test_log_messages_stay_text(tilewright, monkeypatch):
    monkeypatch.setattr(train_command, "_run", lambda *_: logging.getLogger("tilewright").error("Cannot save %s", NAME))
    assert tilewright("train", "mnist").err == f"tilewright: Cannot save {SHOWN}\n"


def test_warnings_stay_text(tmp_path):
    (tmp_path / NAME).write_text("in the way")
    program = "from tilewright.cli import main, train_command; from tilewright.runtime import cache\n"
    program += "train_command._run = lambda *_: cache.store('a', b''); main(['train', 'mnist'])"
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path)}
        | {"TILEWRIGHT_CACHE_DIR": str(tmp_path / NAME), "TMPDIR": str(tmp_path)}
    )
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert line.startswith("tilewright: warning: Cannot write to") and SHOWN in line


@pytest.mark.parametrize("command", ["inspect {}", "verify {}", "diff {} {}", "convert {} out"])
def test_remedies_name_flags_and_leave_users_text_alone(tilewright, command):
    name, key = "it's weights_key=.pt", "my weights_key=1"
    torch.save({key: tensors(a=1), "other": tensors(a=1), "third": {"epoch": 1}}, name)
    arguments = [word.format(name) for word in command.split()]
    message = tilewright("ckpt", *arguments, "--weights-key", "weights_key=").err
    assert f"--weights-key 'weights_key=' is not in {name}." in message and repr(key) in message
    save_file(tensors(a=1), name)
    assert tilewright("ckpt", *arguments, "--weights-key", "a").err.startswith("tilewright: --weights-key cannot apply")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_plan_names_flags_and_keeps_the_options_of_rules(tilewright, tmp_path, flags):
    model = module_of(tensors(q=2, k=2, v=2))
    checkpoint = saved(tmp_path, model, take_steps(torch.optim.AdamW([model.q])))
    (tmp_path / "rules").write_text("q, k -> qk, axis=0\nv -> a, b, axis=0")
    _, out, err = tilewright("ckpt", "convert", checkpoint.path, "out", "--rules", "rules", *flags)
    assert "; --reset-state starts" in out + err and "give sizes=[...]" in out + err
    (tmp_path / "rules").write_text("q -> q, reset_state=1")
    assert "(q -> q, reset_state=1)" in tilewright("ckpt", "convert", checkpoint.path, "out", "--rules", "rules").err


@pytest.mark.parametrize("command", ["bench --seconds", "tune --minutes"])
def test_a_bad_number_names_its_flag(tilewright, command):
    assert f"{command.split()[1]} must be" in tilewright(*command.split(), "nan").err


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_convert_makes_no_folder_with_the_name_of_a_file(tilewright, tmp_path, flags):
    status, _, err = tilewright("ckpt", "convert", saved(tmp_path, tensors(a=1)).path, "out.pt", *flags)
    assert status == 1 and "end the name in .safetensors" in err
    assert not (tmp_path / "out.pt").exists()


def test_a_remedy_that_has_no_flag_is_left_out(tilewright, tmp_path):
    save_file(tensors(a=1), "shard.safetensors")
    index = {"metadata": {"total_size": 400}, "weight_map": {"a": "shard.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    _, out, err = tilewright("ckpt", "verify", tmp_path)
    assert (out + err).endswith("remove its total_size\n")
