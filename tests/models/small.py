"""Other libraries' models, with random weights and at small sizes."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
TOKENS = torch.tensor([[1, 5, 2, 7, 3, 9], [4, 4, 8, 1, 6, 2]])
_SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}


def language_model(name, **changes):
    if name == "t5":
        sizes = {"vocab_size": 24, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", dropout_rate=0.0)
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    if name == "gpt2":
        sizes = {"vocab_size": 24, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **_SIZES | changes))


def with_random_vectors(model):
    """Norms start with weights of 1 or 0, which would hide a wrong formula."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def loss_and_gradients(model, **keywords):
    loss = model(input_ids=TOKENS, labels=TOKENS, **keywords).loss
    return loss, *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
