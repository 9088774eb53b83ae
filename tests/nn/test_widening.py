"""Which parameters `MixedPrecision` widens, and when."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import tilewright as tw
from tilewright.nn import MixedPrecision

NORMS = {
    "layer": lambda: nn.LayerNorm(5),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm1d(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "our layer": lambda: tw.nn.LayerNorm(5),
    "fused batch": lambda: tw.nn.BatchNorm1d(4, activation="tanh"),
}


def dtypes(model, trained):
    return {param.dtype for param in model.parameters() if param.requires_grad == trained}


def frozen_linear():
    return MixedPrecision(nn.Linear(3, 2).bfloat16().requires_grad_(False))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_lora_base_stays_16_bit_and_trains_and_merges(stored):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    lora = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.GPT2LMHeadModel(config).to(stored), lora)
    model, tokens = MixedPrecision(adapted).eval(), torch.randint(50, (2, 8))
    model(tokens, labels=tokens).loss.backward()
    assert (dtypes(model, False), dtypes(model, True)) == ({stored}, {torch.float32})
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)
    with torch.no_grad():
        before = model(tokens).logits.float()
        with adapted.disable_adapter():
            base = model(tokens).logits.float()
        adapted.merge_adapter()
        assert (model(tokens).logits - before).norm() < (base - before).norm() / 4


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", NORMS)
def test_a_frozen_norm_takes_what_a_trained_layer_gives(norm, stored):
    plain = nn.Sequential(nn.Embedding(9, 5), NORMS[norm]().requires_grad_(False)).to(stored)
    original, model, ids = copy.deepcopy(plain), MixedPrecision(plain), torch.randint(9, (6, 4))
    assert torch.equal(model(ids), original(ids))
    assert (dtypes(model, False), dtypes(model, True)) == ({stored}, {torch.float32})


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_that_trains_only_its_bias_is_widened_whole(norm):
    model = MixedPrecision(NORMS[norm]().bfloat16().requires_grad_(False))
    model.bias.requires_grad_()
    model(torch.randn(6, 4, 5)).sum().backward()
    assert {each.dtype for each in model.state_dict().values() if each.is_floating_point()} == {torch.float32}
    assert model.bias.grad.dtype == torch.float32


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_weight_that_is_unfrozen_later_sums_in_float32(wrap):
    model, x = wrap(inner := frozen_linear()), torch.ones(1, 3)
    weight = inner.weight
    model(x)
    weight.requires_grad_()
    with torch.inference_mode():
        inner(x)
    for _ in range(300):
        model(x).sum().backward()
    assert inner.weight is weight and weight.grad.unique().tolist() == [300]
    inner.bias.requires_grad_()
    for _ in range(300):
        model(x).sum().backward()
    assert inner.bias.grad.unique().tolist() == [300]


def test_a_frozen_model_compiles_whole():
    model = MixedPrecision(nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5)).half().requires_grad_(False))
    x = torch.randn(2, 3)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_load_just_after_unfreezing_is_not_rounded(tmp_path):
    saved = nn.Linear(3, 2)
    (stored := tw.checkpoint.FlexCheckpoint(tmp_path)).save(saved)
    for load in (stored.load, lambda model: model.load_state_dict(saved.state_dict())):
        (model := frozen_linear()).module.requires_grad_()
        load(model)
        assert torch.equal(model.weight, saved.weight)


class WithToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.layer = nn.Parameter(torch.zeros(1, 3)), nn.Linear(3, 3)

    def forward(self, x):
        return torch.cat([self.token, self.layer(x)])


def test_frozen_weights_that_autocast_refuses_are_explained():
    frozen, x = WithToken().half().requires_grad_(False), torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=r"frozen parameters in 16 bits.*dtype=torch.float16"):
        MixedPrecision(frozen)(x)
    with pytest.raises(RuntimeError) as unrelated:
        MixedPrecision(frozen)(torch.ones(2, 4))
    assert not hasattr(unrelated.value, "__notes__")
    assert MixedPrecision(frozen, torch.float16)(x).shape == MixedPrecision(frozen.float())(x).shape == (3, 3)
