"""The norms, activations and gated layers that transformers and timm write for themselves."""

import copy
import inspect
import pickle

import pytest
import torch

import tilewright as tw
from tests.models.small import TOKENS, language_model, loss_and_gradients, transformers, with_random_vectors
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of

timm = pytest.importorskip("timm")


@pytest.mark.parametrize("name", ["llama", "gemma", "gemma2", "qwen3", "phi3", "t5"])
def test_norms_and_gated_layers_are_ours(name):
    stock = with_random_vectors(language_model(name))
    ours = converted_copy(stock)
    parts = [each for each in tw.nn.coverage(ours).values() if each.kind.endswith(("Norm", "MLP", "ActDense"))]
    assert len(parts) >= 4 and {each.status for each in parts} == {"ours"}
    assert {"row_norm", "gated"} <= set(operators_of(ours, input_ids=TOKENS, labels=TOKENS))
    torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(stock), rtol=1e-4, atol=1e-5)
    assert list(map(type, tw.nn.revert(ours).modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_a_norm_gives_its_own_dtype_for_mixed_ones(name):
    stock, x = language_model(name).model.norm, torch.randn(2, 3, 16).bfloat16()
    assert torch.equal(converted_copy(stock)(x), stock(x))


TIMM_LAYERS = {
    "LayerNorm": ["row_norm"],
    "RmsNorm": ["row_norm"],
    "LayerNorm2d": ["row_norm"],
    "GroupNorm1": ["group_norm"],
    "GroupNormAct": ["group_norm", "activation_"],
    "LayerNormAct2d": ["row_norm", "activation_"],
    "BatchNormAct2d": ["batch_norm_tracked"],
    "SimpleNorm": [],
}


@pytest.mark.parametrize("name", TIMM_LAYERS)
def test_timms_norms(name):
    stock, x = with_random_vectors(getattr(timm.layers, name)(32)), torch.randn(2, 32, 3, 32)
    ours = converted_copy(stock)
    assert operators_of(copy.deepcopy(ours), x)[:1] == TIMM_LAYERS[name][:1]
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))


def test_timms_batch_norm_absorbs_its_activation():
    stock, x = with_random_vectors(timm.layers.BatchNormAct2d(4, act_layer="hard_swish")), torch.randn(2, 4, 3, 3)
    ours = converted_copy(stock)
    assert_same_function(ours, stock, x)
    assert operators_of(ours, x) == ["batch_norm_tracked"]
    ours.act.register_forward_hook(lambda *_: None)
    assert len(operators_of(ours, x)) == 2


@pytest.mark.parametrize("name", "Swish Mish Sigmoid Tanh HardSwish HardSigmoid GELU GELUTanh QuickGELU".split())
def test_timms_activations(name):
    stock, x = getattr(timm.layers.activations, name)(), 3 * torch.randn(50)
    ours = converted_copy(stock)
    assert len(operators_of(ours, x)) == 1
    torch.testing.assert_close(ours(x), stock(x))


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "convnext_atto", "mobilenetv3_small_050"])
def test_no_norm_of_an_image_model_is_left(name):
    with torch.device("meta"):
        report = tw.nn.coverage(tw.nn.convert(timm.create_model(name)))
    assert {each.status for each in report.values() if "Norm" in each.kind} == {"ours"}
    assert "Identity" not in {each.kind for each in report.values()}


@pytest.mark.parametrize("keywords", [{}, {"num_items_in_batch": torch.tensor(7)}, {"shift_labels": TOKENS.flip(1)}])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_fused_loss_is_the_models_own(name, keywords):
    stock = language_model(name).train()
    ours = converted_copy(stock, fuse_loss=True)
    found, expected = (loss_and_gradients(each, **keywords) for each in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    output = ours(TOKENS, labels=TOKENS)
    assert output.logits is None and output.hidden_states is None and output[0] is output.loss


def test_a_model_with_a_fused_loss_is_still_itself(tmp_path):
    stock = language_model("llama").eval()
    ours = tw.nn.convert(converted_copy(stock, fuse_loss=True), fuse_loss=True)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    torch.testing.assert_close(ours(TOKENS, labels=TOKENS).logits, stock(TOKENS).logits)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (ours, stock)))
    assert pickle.loads(pickle.dumps(ours)).train()(TOKENS, labels=TOKENS).logits is None
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )
    assert type(tw.nn.revert(ours)) is type(stock)


def test_the_fused_loss_of_a_16_bit_model_is_float32():
    stock = language_model("llama").bfloat16().train()
    found, expected = (each(TOKENS, labels=TOKENS).loss for each in (converted_copy(stock, fuse_loss=True), stock))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)


@pytest.mark.slow
def test_the_fused_loss_compiles():
    stock = language_model("llama").train()
    compiled = torch.compile(converted_copy(stock, fuse_loss=True), backend="aot_eager")
    torch.testing.assert_close(loss_and_gradients(compiled), loss_and_gradients(stock), rtol=1e-4, atol=1e-5)


def test_a_head_with_a_hook_is_called():
    ours = tw.nn.convert(language_model("llama").train(), fuse_loss=True)
    ours.lm_head.register_forward_hook(lambda _, __, logits: logits * 0)
    assert ours(TOKENS, labels=TOKENS).loss.item() == pytest.approx(torch.tensor(24.0).log().item())


@pytest.mark.parametrize(("name", "message"), [("gemma2", "changes its logits"), ("t5", "causal language model")])
def test_another_loss_is_refused_and_nothing_is_converted(name, message):
    model = language_model(name).train()
    with pytest.raises(ValueError, match=message):
        tw.nn.convert(model, fuse_loss=True)
    assert not tw.nn.coverage(model).ours and all(each.training for each in model.modules())


@pytest.mark.parametrize(
    "change",
    [
        lambda model, loss, keywords: loss + model.training,
        lambda model, loss, keywords: loss * keywords.get("attention_mask", TOKENS > 0).float().mean(),
        lambda model, loss, keywords: loss * keywords.get("num_items_in_batch", 1),
    ],
    ids=["in training", "with padding", "with a count"],
)
def test_a_loss_that_differs_only_sometimes_is_refused(change):
    class Changed(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, logits_to_keep=0, **keywords):
            output = super().forward(input_ids, labels=labels, **keywords)
            if labels is not None:
                output.loss = change(self, output.loss, keywords)
            return output

    with pytest.raises(ValueError, match="another loss"):
        tw.nn.convert(Changed(language_model("llama").config), fuse_loss=True)


def test_a_loss_that_is_chosen_later_is_used():
    ours = tw.nn.convert(language_model("llama").train(), fuse_loss=True)
    ours.loss_type = "ForMaskedLM"
    assert ours(TOKENS, labels=TOKENS).logits is not None


def test_a_fused_model_is_reverted_through_mixed_precision():
    wrapper = tw.nn.MixedPrecision(model := tw.nn.convert(language_model("llama").train(), fuse_loss=True))
    assert wrapper(TOKENS, labels=TOKENS).logits is None
    assert tw.nn.revert(wrapper)(TOKENS, labels=TOKENS).logits.dtype == torch.bfloat16
    assert type(model) is transformers.LlamaForCausalLM


def test_inputs_keep_their_names_and_may_be_overwritten():
    norm, x = language_model("llama").model.norm, torch.randn(2, 16)
    torch.testing.assert_close(converted_copy(norm)(hidden_states=x), norm(x))
    for name in ("Swish", "Sigmoid"):
        layer, given = getattr(timm.layers.activations, name)(inplace=True), x.clone()
        converted_copy(layer)(x=given)
        torch.testing.assert_close(given, layer(x.clone()))
