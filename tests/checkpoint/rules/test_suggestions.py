import pytest

from tilewright.checkpoint.rules.suggestions import hint, nearest

PARTS = ["attn.q_proj", "attn.k_proj", "mlp.up", "mlp.down", "norm"]
KEYS = [f"transformer.h.{n}.{part}.{leaf}" for n in range(1000) for part in PARTS for leaf in ("weight", "bias")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("h.17.mlp.up.bias", "h.17.mlp.up.bias"),
        ("module.transformer.h.17.mlp.up.bias", "h.17.mlp.up.bias"),
        ("transformer.h.917.attn.k_prj.weight", "h.917.attn.k_proj.weight"),
        ("transfromer.h.5.norm.wieght", "h.5.norm.weight"),
        ("h.*.mlp.down.weight", "h.0.mlp.down.weight"),
        ("**.nrom.bias", "h.0.norm.bias"),
    ],
)
def test_the_meant_key_comes_first(text, expected):
    assert nearest(text, KEYS)[0] == f"transformer.{expected}"


def test_hint():
    assert hint("fc.w", {"module.fc.w", "fc.b", "other"}) == "; nearest: 'module.fc.w', 'fc.b'"
    assert hint("zzzz", KEYS) == hint("a", []) == hint("**", KEYS) == ""
