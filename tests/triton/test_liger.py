"""Another library's kernels, as they come from PyPI, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_matches_torch

pytestmark = [pytest.mark.usefixtures("enabled"), pytest.mark.slow]
ROWS, WIDTH = 37, 200
MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
LABELS = torch.arange(ROWS).mul(7).remainder(WIDTH).where(torch.arange(ROWS) % 5 > 0, -100)


def rotated(q, k, angles):
    def turn(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x) + torch.cat([-second, first], -1) * angles.sin().to(x)

    return torch.cat([turn(q), turn(k)], 1)


def operators(liger):
    """Each is theirs, PyTorch's, and the shapes of the inputs."""
    angles = torch.arange(11.0)[None, :, None] * torch.linspace(0.1, 1, 12).repeat(2)
    target = torch.linspace(-2, 2, ROWS * WIDTH).view(MATRIX).softmax(1)
    return {
        "rms_norm": (
            lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
            lambda x, w: w * F.rms_norm(x, VECTOR, eps=1e-6),
            [MATRIX, VECTOR],
        ),
        "layer_norm": (
            lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
            lambda x, w, b: F.layer_norm(x, VECTOR, w, b),
            [MATRIX, VECTOR, VECTOR],
        ),
        "group_norm": (
            lambda x, w, b: liger.liger_group_norm(x, w, b, 12, 3, 1e-5),
            lambda x, w, b: F.group_norm(x, 3, w, b),
            [(5, 12, 50), (12,), (12,)],
        ),
        "swiglu": (liger.liger_swiglu, lambda a, b: F.silu(a) * b, [MATRIX, MATRIX]),
        "geglu": (liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, [MATRIX, MATRIX]),
        "softmax": (liger.liger_softmax, lambda x: x.softmax(1), [MATRIX]),
        "cross_entropy": (
            lambda x: liger.liger_cross_entropy(x, LABELS, label_smoothing=0.1, softcap=30.0).to(x),
            lambda x: F.cross_entropy(30 * (x / 30).tanh(), LABELS, label_smoothing=0.1),
            [MATRIX],
        ),
        "linear_cross_entropy": (
            lambda x, w: liger.liger_fused_linear_cross_entropy(x, w, LABELS).to(x),
            lambda x, w: F.cross_entropy(x @ w.T, LABELS),
            [(ROWS, 24), (WIDTH, 24)],
        ),
        "kl_div": (
            lambda x: liger.liger_kl_div(x, target.to(x), reduction="batchmean").to(x),
            lambda x: F.kl_div(x, target.to(x), reduction="batchmean"),
            [MATRIX],
        ),
        "rope": (
            lambda q, k: torch.cat(liger.liger_rope(q, k, angles.cos().to(q), angles.sin().to(q)), 1),
            lambda q, k: rotated(q, k, angles),
            [(2, 6, 11, 24), (2, 3, 11, 24)],
        ),
    }


NAMES = "rms_norm layer_norm group_norm swiglu geglu softmax cross_entropy linear_cross_entropy kl_div rope".split()


@pytest.mark.skipif(torch.cuda.is_available(), reason="beside a GPU, Liger chooses its kernels for that")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_ligers_operators(name, dtype):
    from liger_kernel.transformers import functional

    theirs, torchs, shapes = operators(functional)[name]

    def on_copies(*inputs):
        """Liger overwrites its inputs, and the gradient that it is given."""
        result = theirs(*(x.clone() for x in inputs))
        result.register_hook(torch.clone)
        return result

    assert_matches_torch(on_copies, torchs, *(torch.randn(shape, dtype=dtype) for shape in shapes))
