"""Hugging Face's own layers, on a GPT-2 with random weights."""

import copy
import pickle

import pytest
import torch

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of

transformers = pytest.importorskip("transformers")
TOKENS = torch.tensor([[1, 5, 2, 7]])


@pytest.fixture
def model():
    config = transformers.GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "silu"]
)
def test_activations_alone_and_fused(name):
    stock = torch.nn.Sequential(transformers.pytorch_utils.Conv1D(5, 4), transformers.activations.ACT2FN[name]).double()
    ours, x = converted_copy(stock), torch.randn(3, 4, dtype=torch.float64)
    assert isinstance(ours[1], type(stock[1])) and repr(ours) == repr(stock)
    assert operators_of(ours, x) == ["gemm"]
    assert operators_of(ours[1], x) in (["gelu"], ["gelu_tanh"], ["silu"])
    torch.testing.assert_close(ours[1](3 * x), stock[1](3 * x), rtol=0, atol=1e-10)
    assert_same_function(ours, stock, 50 * x)


def test_an_activation_with_another_function_is_left():
    activation = transformers.activations.ACT2FN["gelu"]
    activation.act = torch.relu
    assert tw.nn.coverage(activation).not_ours == {"": "its act was replaced"}


def test_copies_and_saved_models(model, tmp_path):
    expected = model(TOKENS).logits
    tw.nn.convert(model).save_pretrained(tmp_path)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert tw.nn.coverage(each) == tw.nn.coverage(model)
        assert each.lm_head.weight is each.transformer.wte.weight
        torch.testing.assert_close(each(TOKENS).logits, expected)
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, expected)


def test_initialisation_still_recognises_the_layers(model):
    ours = converted_copy(model)
    for each in (model, ours):
        torch.manual_seed(1)
        for parameter in each.parameters():
            vars(parameter).clear()
            torch.nn.init.constant_(parameter, 7)
        each.apply(each._init_weights)
    assert not any((each == 7).any() for each in ours.parameters())
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_generation_and_a_larger_vocabulary(model):
    ours = converted_copy(model)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=4, pad_token_id=0) for each in (ours, model)))
    ours.resize_token_embeddings(13, mean_resizing=False)
    assert ours(TOKENS).logits.shape == (1, 4, 13)


def test_mixed_precision_takes_over_conv1d(model):
    assert operators_of(tw.nn.MixedPrecision(model), TOKENS) == ["gemm"] * 5
