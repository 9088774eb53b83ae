"""Fine-tune a language model with LoRA and Hugging Face's Trainer, in bfloat16. Run it again to resume.

Needs transformers, peft and accelerate.
"""

import argparse
from pathlib import Path

import peft
import transformers

import tilewright as tw

BLOCK = 64


class Trainer(tw.checkpoint.TrainerMixin, transformers.Trainer):
    """It keeps each checkpoint's weights, optimizer and scheduler in a FlexCheckpoint."""


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("lora-run"))
options = parser.parse_args()

tw.enable()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = tw.nn.convert(transformers.AutoModelForCausalLM.from_pretrained(options.model), fuse_loss=True)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
model = tw.nn.MixedPrecision(model)

tokens = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids
blocks = [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK)]
if not blocks:
    parser.error(f"{options.text} has fewer than {BLOCK} tokens")
rows = [{"input_ids": block, "labels": block} for block in blocks]

arguments = transformers.TrainingArguments(
    str(options.out), max_steps=options.steps, save_steps=10, per_device_train_batch_size=4, learning_rate=1e-3
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
before = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*")))
print(f"loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")

prompt = tokenizer(tokenizer.decode(tokens[:8]), return_tensors="pt").to(model.device)
print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)[0]))
