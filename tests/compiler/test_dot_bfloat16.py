"""The instructions that multiply bfloat16. One that the host lacks runs as its portable model."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.compiler.test_dot import check_layouts, integers, ragged_lines
from tests.runtime.support import assert_same, guarded
from tilewright.compiler import host
from tilewright.runtime.cpu import build, support
from tilewright.runtime.launch import cpu_vectors, launch

PAIRED = [name for name, each in host.INSTRUCTION_SETS.items() if each.bfloat16]


@pytest.fixture(params=PAIRED)
def every_instruction(request):
    with cpu_vectors(request.param):
        yield


def test_every_remainder_in_every_layout(every_instruction):
    sizes = [(m, n, 1 + (7 * m + n) % 64) for m in (*range(1, 18), 32, 33, 49) for n in (1, 16, 17, 48, 63, 65, 128)]
    sizes += [(m, 37, k) for m in (1, 2, 3, 64) for k in (65, 96, 127, 128)]
    check_layouts(torch.bfloat16, torch.float32, (64, 128, 128), sizes)


@pytest.mark.parametrize("block", [(2, 4, 16), (32, 1, 32)], ids=str)
def test_tiles_narrower_than_a_vector(block, every_instruction):
    check_layouts(torch.bfloat16, torch.float32, block, [block, tuple(max(1, extent - 1) for extent in block)])


@pytest.mark.parametrize("n", [16, 128])
def test_masks_that_split_pairs(n, every_instruction):
    m, k, pitch = 64, 128, 201
    a, b = (integers(k * pitch + 128) for _ in range(2))
    spans = torch.tensor([[0, m], [0, 0], [7, 7], [5, m], [0, 9], [20, 41], [3, 4], [2, 6]])[torch.randint(8, (k,))]
    firsts, stops, c = spans[:, :1], spans[:, 1:], torch.ones(m + k, n)
    narrow = guarded(a.bfloat16()), guarded(b.bfloat16())
    launch(ragged_lines, (1,), *narrow, c, spans.T.int().contiguous(), pitch, m, n, k)
    i, j, lines = torch.arange(m), torch.arange(n), b.as_strided((k, n), (pitch, 1))
    across = a.as_strided((k, m), (pitch, 1)) * ((i >= firsts) & (i < stops))
    masked = lines * ((j >= firsts // 4) & (j < 2 * stops))
    assert torch.equal(c, torch.cat([across.T @ masked, across @ lines[:m]]))


@triton.jit
def computed(a_ptr, b_ptr, c_ptr):
    offs = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = (tl.load(a_ptr + offs) + 0.25).to(tl.bfloat16), tl.load(b_ptr + offs)
    tl.store(c_ptr + offs, tl.dot(a, b))
    tl.store(c_ptr + 1024 + offs, tl.dot(a.T, (b * 2).T))
    tl.store(c_ptr + 2048 + offs, tl.dot(tl.full((32, 32), 3, tl.bfloat16), a))


def test_computed_operands_are_rounded_once_and_keep_infinity_and_nan(every_instruction):
    a, b, c = integers(32, 32) * 100.5, integers(32, 32), torch.ones(3, 32, 32)
    a[3, 31], b[20, 7] = float("inf"), float("nan")
    launch(computed, (1,), a, b.bfloat16(), c)
    a = (a + 0.25).bfloat16().float()
    products = [(a, b), (a.T, 2 * b.T), (torch.full((32, 32), 3.0), a)]
    assert_same(c, torch.stack([(left[:, :, None] * right).sum(1) for left, right in products]))


@pytest.mark.parametrize("name", PAIRED)
def test_the_trial_passes(name):
    assert support.helper_library("dot_bf16", host.INSTRUCTION_SETS[name]).trial() == 0


@pytest.mark.parametrize(
    ("body", "fault"), [("return 1;", "in a trial"), ("__builtin_trap();", "in a trial"), ("nonsense", "unknown")]
)
def test_an_instruction_that_fails_its_trial_is_not_used(monkeypatch, body, fault):
    unproven = replace(host.native_vectors(), name=body, bfloat16="untried", is_proven=False)
    source, faulty = support.helper_source, [build.Library("dot", f"int trial(void) {{ {body} }}", [])]
    monkeypatch.setattr(support, "helper_source", lambda *arguments: faulty.pop() if faulty else source(*arguments))
    with pytest.warns(UserWarning, match=f"untried .*{fault}"):
        assert hasattr(support.helper_library("dot_bf16", unproven), "dot")


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="needs ARM tools")
def test_the_arm_library_passes_the_trial_in_an_emulator(tmp_path):
    (tmp_path / "main.c").write_text('#include "dot.c"\nint main(void) { return trial() != 0; }\n')
    flags = support.helper_flags(support.HELPERS["dot_bf16"], host.INSTRUCTION_SETS["neon_bf16"])
    flags += [*build.FLAGS.replace("-shared", "-static").split(), "-UEMULATED", "-I", build.INCLUDE]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "main.c", "-o", "main", "-lm"], cwd=tmp_path, check=True)

    def status(processor):
        return subprocess.run(["qemu-aarch64", "-cpu", processor, "main"], cwd=tmp_path, capture_output=True).returncode

    assert status("max") == 0
    # The older core lacks BFDOT, which shows that the real instruction was in the build.
    assert status("cortex-a57") != 0
