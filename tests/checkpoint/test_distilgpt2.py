import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from tests.checkpoint.support import assert_identical
from tests.hub import download
from tilewright.checkpoint import FlexCheckpoint

WIDTH, HEADS = 768, 12
RULES = """
transformer.** -> **
h.*.attn.bias -> _                     # the causal mask
h.*.attn.c_attn.weight^T -> blocks.*.q.weight, blocks.*.k.weight, blocks.*.v.weight, axis=0
h.*.attn.c_attn.bias -> blocks.*.q.bias, blocks.*.k.bias, blocks.*.v.bias, axis=0
h.*.*.c_*.weight^T -> h.*.*.c_*.weight
h.*.attn.c_proj.* -> blocks.*.out.*
h.*.mlp.c_fc.* -> blocks.*.up.*
h.*.mlp.c_proj.* -> blocks.*.down.*
h.*.ln_*.* -> blocks.*.norm*.*
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = (each(self.norm1(x)).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50257, WIDTH), nn.Embedding(1024, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(6)))
        self.ln_f, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 50257, bias=False)
        self.head.weight = self.wte.weight

    def forward(self, tokens):
        return self.head(self.ln_f(self.blocks(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])))


@torch.no_grad()
def test_distilgpt2_loads_by_rules_and_exports_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = download("distilbert/distilgpt2")
    with torch.device("meta"):
        model = Gpt()
    FlexCheckpoint(folder).load(model, rules=RULES, device="cpu")
    file = FlexCheckpoint(tmp_path / "exported").export(model, rules=RULES, like=folder)
    exported, original = load_file(file), load_file(folder / "model.safetensors")
    assert len(exported) == 82
    assert_identical(*({key: each.view(torch.int32) for key, each in both.items()} for both in (exported, original)))

    reference, details = transformers.AutoModelForCausalLM.from_pretrained(file.parent, output_loading_info=True)
    assert not details["missing_keys"]
    tokens = torch.randint(50257, (2, 16))
    torch.testing.assert_close(model.double()(tokens), reference.double()(tokens).logits, rtol=1e-10, atol=1e-10)
