import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint.support import assert_identical, module_of, refused, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.foreign import Hints, read_foreign

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=2, n_head=2))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def half_frozen():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))
    model.bert.encoder.layer[0].requires_grad_(False)
    return model


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(llama(), config)


def trainer_of(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, weight_decay=0.1, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    ids = torch.randint(12, (8, 5))
    return transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids])


LORA_OPTIONS = {
    "rules": [
        "**.lora_?.weight -> **.lora_?.default.weight",
        "**.lm_head.weight -> **.lm_head.modules_to_save.default.weight",
    ],
    "strict": False,
}


@pytest.mark.parametrize(
    ("build", "optim"),
    [(gpt2, "adamw_torch"), (llama, "adafactor"), (half_frozen, "adamw_torch_fused"), (lora, "adamw_torch")],
)
def test_a_real_trainers_folder_needs_no_names(tmp_path, build, optim):
    trainer, fresh = (trainer_of(build(), tmp_path, optim=optim) for _ in range(2))
    trainer.train()
    checkpoint = FlexCheckpoint(tmp_path / "checkpoint-2")
    checkpoint.load(fresh.model, fresh.create_optimizer(), **(LORA_OPTIONS if build is lora else {}))
    assert_identical(fresh.optimizer.state_dict(), trainer.optimizer.state_dict())
    if build is half_frozen:
        thawed = fresh.model.requires_grad_(True)
        assert "others were frozen" in refused(checkpoint, thawed, torch.optim.AdamW(thawed.parameters()))
    if build is gpt2:
        lookalike = module_of(dict(sorted(fresh.model.named_parameters())))
        assert "transformers' 'gpt2'" in refused(checkpoint, lookalike, torch.optim.AdamW(lookalike.parameters()))


def build(prefix="", **others):
    shapes = {"z__weight": (2, 2), "z__bias": 2, "a__weight": (2, 2), "a__bias": 2} | others
    return module_of(tensors(**{prefix + key: shape for key, shape in shapes.items()}))


def by_decay(model, order=list):
    named = order(model.named_parameters())
    groups = [[param for key, param in named if key.endswith(kind)] for kind in ("weight", "bias")]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def folder_of(path, model, optimizer):
    take_steps(optimizer)
    save_file(model.state_dict(), path / "model.safetensors")
    torch.save(optimizer.state_dict(), path / "optimizer.pt")
    return FlexCheckpoint(path)


def test_a_prefix_and_a_dropped_head_leave_the_order_known(tmp_path):
    source, model = build(head__weight=(3, 2)), build("net__")
    checkpoint = folder_of(tmp_path, source, saved := by_decay(source))
    checkpoint.load(model, optimizer := by_decay(model), rules=["head.* -> _", "** -> net.**"])
    for key, param in model.net.named_parameters():
        assert_identical(optimizer.state[param], saved.state[source.get_parameter(key)])


def test_a_parameter_without_state_keeps_its_place(tmp_path):
    source, model = build(), build()
    checkpoint = folder_of(tmp_path, source, saved := by_decay(source))
    del saved.state[source.z.weight]
    torch.save(saved.state_dict(), tmp_path / "optimizer.pt")
    optimizer = by_decay(model)
    assert checkpoint.load(model, optimizer).fresh == ["z.weight"]
    assert_identical(optimizer.state[model.a.weight], saved.state[source.a.weight])


def test_one_group_is_taken_only_beside_its_like(tmp_path):
    source, model = build(), build()
    checkpoint = folder_of(tmp_path, source, saved := torch.optim.AdamW(source.parameters()))
    checkpoint.load(model, optimizer := torch.optim.AdamW(model.parameters()))
    assert_identical(optimizer.state_dict(), saved.state_dict())
    assert "neither the Trainer's" in refused(checkpoint, model, by_decay(model))


def test_equal_shapes_are_never_guessed(tmp_path):
    source, model = build(), build()
    checkpoint = folder_of(tmp_path, source, saved := by_decay(source, sorted))
    assert "param_names=" in refused(checkpoint, model, by_decay(model, sorted))
    checkpoint.load(model, optimizer := by_decay(model), param_names=["a.weight", "z.weight", "a.bias", "z.bias"])
    assert_identical(optimizer.state[model.z.bias], saved.state[source.z.bias])
    other = module_of(tensors(p__weight=(2, 2), p__bias=2, q__weight=(2, 2), q__bias=2))
    assert "does not show where" in refused(checkpoint, other, by_decay(other), rules=["a.* -> p.*", "z.* -> q.*"])


def test_without_a_model_only_shapes_or_a_pickles_order_tell(tmp_path, trained, assert_holds):
    folder_of(tmp_path, *trained)
    assert_holds(read_foreign(tmp_path, Hints()), with_optimizer=True)
    folder_of(tmp_path, source := build(), by_decay(source))
    with pytest.raises(CheckpointError, match=r"only the model.*param_names="):
        read_foreign(tmp_path, Hints()).optimizers()
    (tmp_path / "model.safetensors").unlink()
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    groups = read_foreign(tmp_path, Hints()).optimizers()[0].groups
    assert [group.keys for group in groups] == [["z.weight", "a.weight"], ["z.bias", "a.bias"]]


@pytest.mark.parametrize("same_start", [True, False])
def test_another_frozen_layer_of_equal_shapes_is_noticed(tmp_path, same_start):
    def frozen(layer, seed):
        torch.manual_seed(seed)
        model = llama()
        model.model.layers[layer].requires_grad_(False)
        return trainer_of(model, tmp_path)

    trainer, other, same = frozen(0, 0), frozen(1, 0 if same_start else 1), frozen(0, 0 if same_start else 1)
    trainer.train()
    checkpoint = FlexCheckpoint(tmp_path / "checkpoint-2")
    assert "frozen then" in refused(checkpoint, other.model, other.create_optimizer())
    for _ in range(2):
        checkpoint.load(same.model, same.create_optimizer())
        assert_identical(same.optimizer.state_dict(), trainer.optimizer.state_dict())
