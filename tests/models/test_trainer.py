"""Hugging Face's Trainer and peft, with `MixedPrecision` and FlexCheckpoint."""

import copy
import pickle

import pytest
import torch

import tilewright as tw
from tests.models.small import TOKENS, language_model, transformers

peft = pytest.importorskip("peft")
ROWS = [{"input_ids": row, "labels": row, "unused": "text"} for row in torch.arange(48).view(8, 6) % 23 + 1]


class FlexTrainer(tw.checkpoint.TrainerMixin, transformers.Trainer):
    pass


def trainer_of(model, folder, cls=transformers.Trainer, steps=4, **keywords):
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=2, per_device_train_batch_size=2, learning_rate=1e-2,
        use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    return cls(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, **keywords)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"))


WRAPPINGS = {
    "whole": tw.nn.MixedPrecision,
    "lora inside": lambda model: tw.nn.MixedPrecision(with_lora(model)),
    "lora outside": lambda model: with_lora(tw.nn.MixedPrecision(model)),
    "fused loss": lambda model: tw.nn.MixedPrecision(with_lora(tw.nn.convert(model, fuse_loss=True))),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_mixed_precision_trains_evaluates_saves_and_generates(wrapping, tmp_path):
    stock = language_model("llama")
    trainer = trainer_of(model := WRAPPINGS[wrapping](copy.deepcopy(stock)), tmp_path)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert {each.dtype for each in model.parameters()} == {torch.float32}

    trainer.save_model(str(tmp_path / "saved"))
    if wrapping == "whole":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    else:
        loaded = peft.PeftModel.from_pretrained(stock, tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    dtypes = set()
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    assert model.generate(input_ids=TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 8)
    assert dtypes == {torch.bfloat16}


def test_the_wrapper_is_a_view_of_the_model():
    model = language_model("gpt2")
    wrapper = tw.nn.MixedPrecision(model)
    assert isinstance(wrapper, tw.nn.MixedPrecision) and isinstance(wrapper, type(model)) and wrapper.module is model
    assert not wrapper.eval().training and not model.training
    assert model(TOKENS).logits.dtype == torch.float32
    for each in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper)), tw.nn.MixedPrecision(wrapper)):
        assert torch.equal(each(TOKENS).logits, wrapper(TOKENS).logits) and each(TOKENS).logits.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="Convert first"):
        tw.nn.convert(wrapper, fuse_loss=True)


@pytest.mark.parametrize("prepare", [lambda model: model, WRAPPINGS["lora inside"]], ids=["whole", "lora"])
def test_a_resumed_run_ends_with_the_same_weights(prepare, tmp_path):
    def run(**keywords):
        torch.manual_seed(0)
        trainer = trainer_of(prepare(language_model("llama", tie_word_embeddings=True)), tmp_path, FlexTrainer)
        trainer.train(**keywords)
        return trainer.model.state_dict()

    expected, halfway = run(), tmp_path / "checkpoint-2"
    assert tw.checkpoint.FlexCheckpoint(halfway / "flex").exists() and not (halfway / "optimizer.pt").exists()
    torch.testing.assert_close(run(resume_from_checkpoint=str(halfway)), expected, rtol=0, atol=0)


def test_a_run_resumes_into_a_larger_vocabulary(tmp_path):
    trainer_of(language_model("llama"), tmp_path, FlexTrainer, steps=2).train()
    rules = [f"{name}.weight -> {name}.weight, resize=0" for name in ("model.embed_tokens", "lm_head")]
    larger = language_model("llama", vocab_size=30)
    trainer = trainer_of(larger, tmp_path, FlexTrainer, resume_options={"rules": rules})
    trainer.train(resume_from_checkpoint=True)
    assert trainer.optimizer.state[larger.lm_head.weight]["step"] == 4


def test_a_plain_trainers_checkpoint_resumes_as_before(tmp_path):
    trainer_of(language_model("llama"), tmp_path, steps=2).train()
    with pytest.raises(ValueError, match="holds none"):
        trainer_of(language_model("llama"), tmp_path, FlexTrainer, resume_options={"cast": True}).train(True)
    trainer = trainer_of(model := language_model("llama"), tmp_path, FlexTrainer)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.optimizer.state[model.lm_head.weight]["step"] == 4
