"""`from_pretrained` gives back the model that was exported."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tilewright as tw
from tests.checkpoint.support import assert_identical
from tilewright.checkpoint import CheckpointError, FlexCheckpoint

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
EMBEDDING = "model.embed_tokens.weight"
RESIZE = f"{EMBEDDING} -> {EMBEDDING}, resize=0"


def llama(kind=transformers.LlamaForCausalLM, **options):
    return kind(transformers.LlamaConfig(**SIZES | {"tie_word_embeddings": True} | options))


@pytest.fixture
def like(tmp_path):
    llama().save_pretrained(tmp_path / "like")
    return tmp_path / "like"


@torch.no_grad()
def trained(model):
    for param in model.parameters():
        param.add_(torch.randn_like(param) / 10)
    return model.eval()


def export(model, like, **options):
    return FlexCheckpoint(like.parent / "out").export(model, like=like, **options).parent


def round_trip(model, like, wrap=lambda model: model, **options):
    back = type(model).from_pretrained(export(wrap(trained(model)), like, **options))
    assert_identical(back.state_dict(), model.state_dict())
    tokens = {"input_ids": torch.tensor([[3, 4, 5]])}
    tokens |= {"decoder_input_ids": tokens["input_ids"]} if model.config.is_encoder_decoder else {}
    torch.testing.assert_close(back(**tokens)[0], model(**tokens)[0])
    return back


def written(like, name="config.json"):
    return json.loads((like.parent / "out" / name).read_text())


def test_a_configuration_that_fits_is_copied_as_it_is(like):
    (like / "generation_config.json").write_text('{"eos_token_id": 2}')
    round_trip(transformers.LlamaForCausalLM.from_pretrained(like), like)
    for name in ("config.json", "generation_config.json"):
        assert (like.parent / "out" / name).read_bytes() == (like / name).read_bytes()


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel])
def test_the_models_own_configuration_is_written(like, wrap):
    round_trip(llama(), like)
    assert round_trip(llama(hidden_act="relu"), like, wrap).config.hidden_act == "relu"


def test_a_converted_model_inside_another_module(like):
    model = llama(hidden_act="relu")
    tw.nn.convert(model)
    export(nn.ModuleDict({"net": trained(model)}), like, rules="** -> net.**")
    back = transformers.AutoModelForCausalLM.from_pretrained(like.parent / "out")
    assert back.config.hidden_act == "relu"
    assert_identical(back.state_dict(), model.state_dict())


def test_an_original_without_a_configuration_gets_the_models(tmp_path):
    FlexCheckpoint(tmp_path / "run").save(model := llama(hidden_act="relu"))
    round_trip(model, tmp_path / "run")
    assert written(tmp_path / "run")["architectures"] == ["LlamaForCausalLM"]


def test_generation_settings_are_the_originals_with_the_models_changes(like):
    (like / "generation_config.json").write_text('{"max_new_tokens": 7, "num_beams": 2}')
    model = llama()
    model.generation_config.num_beams = 3
    export(model, like)
    assert written(like, "generation_config.json") == {"max_new_tokens": 7, "num_beams": 3}


def test_a_generation_setting_that_was_cleared_stays_cleared(like):
    (like / "generation_config.json").write_text('{"max_new_tokens": 7, "num_beams": 2, "eos_token_id": [2, 5]}')
    model = transformers.LlamaForCausalLM.from_pretrained(like)
    model.generation_config.max_new_tokens, model.generation_config.eos_token_id = None, 2
    back = round_trip(model, like).generation_config
    assert (back.max_new_tokens, back.num_beams, back.eos_token_id) == (None, 2, 2)


@pytest.mark.parametrize("size", [40, 20])
def test_the_vocabulary_follows_the_model(like, size):
    model = llama()
    model.resize_token_embeddings(size, mean_resizing=False)
    with pytest.raises(CheckpointError, match="resize=0"):
        export(model, like)
    assert round_trip(model, like, rules=RESIZE).config.vocab_size == size


def test_a_new_head_makes_it_another_class(like):
    round_trip(llama(transformers.LlamaForSequenceClassification, num_labels=3), like, strict=False)
    assert written(like)["architectures"] == ["LlamaForSequenceClassification"]
    (like.parent / "out").rename(like := like.parent / "classifier")
    model = llama(transformers.LlamaForSequenceClassification, num_labels=5)
    round_trip(model, like, rules=["score.* -> _", "_ -> score.*"])
    with pytest.raises(CheckpointError, match=r"'score.weight' would be \[3, 16\]"):
        export(model, like, skip="score.*")


def test_another_class_with_the_same_keys_is_named(like):
    llama(transformers.LlamaForSequenceClassification).save_pretrained(like)
    round_trip(llama(transformers.LlamaForTokenClassification, token_classification_bias=False), like)
    assert written(like)["architectures"] == ["LlamaForTokenClassification"]


@pytest.mark.parametrize("rules", [None, "**.gamma -> **.weight"])
def test_no_stale_weight_stays_under_a_former_name(tmp_path, rules):
    (model := transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))).save_pretrained(like := tmp_path / "like")
    stored = load_file(like / "model.safetensors")
    save_file({key.replace("Norm.weight", "Norm.gamma"): each for key, each in stored.items()}, like / "old")
    (like / "old").replace(like / "model.safetensors")
    round_trip(model, like, rules=rules, strict=False)
    assert len(load_file(tmp_path / "out/model.safetensors")) == len(stored)
    round_trip(transformers.BertModel(model.config), like, rules="bert.** -> **", strict=False)
    assert all(name.startswith("bert.") for name in load_file(tmp_path / "out/model.safetensors"))


def test_a_base_model_goes_back_under_its_prefix(like):
    model = llama(transformers.LlamaModel)
    round_trip(model, like, rules=["model.** -> **", "norm.weight -> _", "_ -> norm.weight"])
    assert load_file(like.parent / "out/model.safetensors").keys() == load_file(like / "model.safetensors").keys()
    assert written(like)["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("rule", ["_ -> lm_head.weight", f"{EMBEDDING} -> {EMBEDDING}, lm_head.weight, copy"])
def test_an_untied_head_stays_untied(like, rule):
    model = llama()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    round_trip(model, like, rules=rule)
    assert written(like)["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings


def test_an_untied_head_of_t5_keeps_its_scale(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "like")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    round_trip(model, tmp_path / "like", strict=False)


def test_a_tie_that_the_configuration_lacks_is_written_twice(like):
    model = llama(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    round_trip(model, like)


def test_layers_may_be_added_and_cut_off(like):
    round_trip(llama(num_hidden_layers=1), like, rules="model.layers.1.** -> _")
    round_trip(
        llama(num_hidden_layers=3), like, rules="model.layers.1.** -> model.layers.1.**, model.layers.2.**, copy"
    )


def test_a_renamed_weight_goes_back_under_a_former_name(tmp_path):
    model = trained(transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False))
    model.save_pretrained(like := tmp_path / "like")
    stored = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in model.state_dict().items()}
    save_file(stored, like / "model.safetensors")
    norm = model.embeddings.LayerNorm
    norm.scale, norm.weight = nn.Parameter(norm.weight + 1), None
    rules = ["embeddings.LayerNorm.gamma -> embeddings.LayerNorm.scale", "**.gamma -> **.weight"]
    back = transformers.BertModel.from_pretrained(export(model, like, rules=rules))
    assert_identical(back.embeddings.LayerNorm.weight.data, norm.scale.data)


def test_a_model_that_its_configuration_would_not_rebuild_is_refused(like):
    def refusal(model, **options):
        with pytest.raises(CheckpointError) as caught:
            export(model, like, **options)
        assert not (like.parent / "out").exists()
        return str(caught.value)

    (model := llama()).value_head = nn.Linear(16, 1)
    assert "has no 'value_head.weight'" in refusal(model, strict=False)
    del (model := llama()).model.layers[1]
    assert "has the layer 'model.layers.1'" in refusal(model, strict=False)
    (model := llama()).model.layers[0].input_layernorm = nn.Identity()
    assert "has 'model.layers.0.input_layernorm.weight'" in refusal(model, strict=False)
    (model := llama(mlp_bias=True)).model.layers[1].mlp.up_proj.bias = None
    assert "has 'model.layers.1.mlp.up_proj.bias'" in refusal(model, strict=False)
    (model := llama()).model.norm = nn.Identity()
    assert "has 'model.norm.weight'" in refusal(model, strict=False)
    (model := llama()).resize_token_embeddings(40, mean_resizing=False)
    model.config.vocab_size = 32
    assert "makes it [32, 16]" in refusal(model, rules=RESIZE)
    rules = ["model.layers.0.** -> _", "model.layers.1.** -> model.layers.0.**"]
    assert "under another name" in refusal(llama(num_hidden_layers=1), rules=rules)


def test_the_configurations_dtype_is_that_of_the_file(tmp_path):
    llama().bfloat16().save_pretrained(like := tmp_path / "like")
    model = transformers.LlamaForCausalLM.from_pretrained(like, dtype=torch.float32)
    assert round_trip(model, like, dtype=torch.float32).dtype == torch.float32
    model.config.rms_norm_eps = 0.5
    assert transformers.LlamaForCausalLM.from_pretrained(export(model, like)).dtype == torch.bfloat16


def with_lora(**options):
    peft = pytest.importorskip("peft")
    return trained(peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)))


def test_lora_goes_into_its_base_only_when_merged(like):
    model = with_lora()
    rules = ["** -> base_model.model.**", "_ -> **.lora_*.**"]
    rules += [f"**.{name}.weight -> **.{name}.base_layer.weight" for name in ("q_proj", "v_proj")]
    with pytest.raises(CheckpointError, match="merge_and_unload"):
        export(model, like, rules=rules)
    round_trip(model.merge_and_unload(), like)


def test_an_adapter_goes_into_an_adapters_folder_without_its_base(tmp_path):
    with_lora().save_pretrained(like := tmp_path / "like")
    model = with_lora(lora_alpha=64)
    out = export(model, like, rules="**.lora_*.weight -> **.lora_*.default.weight", strict=False)
    assert {file.name for file in out.iterdir()} == {file.name for file in like.iterdir()}
    peft = pytest.importorskip("peft")
    assert_identical(load_file(out / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model))
    assert peft.PeftModel.from_pretrained(llama(), out).peft_config["default"].lora_alpha == 64
