import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.optim import lr_scheduler

import tilewright as tw
from tests.checkpoint.support import assert_identical, module_of, refused, saved, take_steps, tensors
from tilewright.checkpoint import FlexCheckpoint

MERGE = "q, k -> qk, axis=0"


def trained(kind=torch.optim.AdamW, steps=2, **shapes):
    model = module_of(tensors(**shapes))
    return model, take_steps(kind(model.parameters()), steps)


@pytest.mark.parametrize(
    "kind",
    [
        *(getattr(torch.optim, name) for name in "AdamW Adagrad Adafactor ASGD NAdam RMSprop Rprop Muon".split()),
        lambda params: torch.optim.SGD(params, momentum=0.9),
        lambda params: torch.optim.Adam(params, lr=torch.tensor(0.1), fused=True),
        tw.optim.AdamW,
    ],
)
@pytest.mark.parametrize("steps", [0, 1], ids=["new", "used"])
def test_a_resumed_optimizer_goes_on_bit_for_bit(tmp_path, kind, steps):
    first, second = (trained(kind, count, a=(3, 4), b=(1, 2)) for count in (3, steps))
    saved(tmp_path, *first).load(*second)
    assert_identical(second[1].state_dict(), first[1].state_dict())
    for _, optimizer in (first, second):
        torch.manual_seed(1)
        take_steps(optimizer)
    assert_identical(second[0].state_dict(), first[0].state_dict())


def test_state_that_is_lists_and_numbers_round_trips(tmp_path):
    first, second = (trained(lambda params: torch.optim.LBFGS(params, max_iter=3), 0, a=4) for _ in range(2))

    def closure():
        first[1].zero_grad()
        (loss := first[0].a.pow(4).sum()).backward()
        return loss.detach()

    first[1].step(closure)
    saved(tmp_path, *first).load(*second)
    assert_identical(second[1].state_dict(), first[1].state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, tw.optim.AdamW])
def test_a_merged_run_continues_as_the_unmerged_one(tmp_path, kind):
    apart, apart_optimizer = trained(kind, 5, q=(4, 3), k=(2, 3))
    merged, merged_optimizer = trained(kind, 0, qk=(3, 6))
    saved(tmp_path, apart, apart_optimizer).load(merged, merged_optimizer, rules="q^T, k^T -> qk, axis=1")
    for _ in range(5):
        take_steps(apart_optimizer, 1)
        merged.qk.grad = torch.cat([apart.q.grad, apart.k.grad]).T.contiguous()
        merged_optimizer.step()
    torch.testing.assert_close(merged.qk, torch.cat([apart.q, apart.k]).T, rtol=3e-7, atol=0)
    assert merged_optimizer.state[merged.qk]["step"] == 10


def test_the_parts_of_a_split_count_their_own_steps(tmp_path):
    model, optimizer = trained(steps=0, q=2, k=2)
    saved(tmp_path, *trained(qk=4)).load(model, optimizer, rules="qk -> q, k, axis=0")
    take_steps(optimizer, 1)
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


def test_no_pattern_reaches_state(tmp_path):
    checkpoint = saved(tmp_path, *trained(fc__weight=2))
    model, optimizer = trained(steps=0, net__fc__weight=2)
    assert "line 1" in refused(checkpoint, model, optimizer, rules="**.exp_avg -> _\n** -> net.**")
    checkpoint.load(model, optimizer, rules="** -> net.**")
    assert sorted(optimizer.state[model.net.fc.weight]) == ["exp_avg", "exp_avg_sq", "step"]


def test_state_is_never_cast(tmp_path):
    source, source_optimizer = trained(w=2)
    source_optimizer.state[source.w]["exp_avg"].fill_(1.0001)
    checkpoint = saved(tmp_path, source, source_optimizer)
    for options in ({"cast": True}, {"rules": "w -> w, dtype=bfloat16"}):
        model = module_of({"w": torch.zeros(2, dtype=torch.bfloat16)})
        checkpoint.load(model, optimizer := torch.optim.AdamW(model.parameters()), **options)
        assert_identical(optimizer.state[model.w]["exp_avg"], torch.full((2,), 1.0001))


def test_unequal_steps_or_options_do_not_merge(tmp_path):
    source, source_optimizer = trained(q=2, k=2)
    source.q.grad = None
    source_optimizer.step()
    model, optimizer = trained(qk=4)
    checkpoint = saved(tmp_path, source, source_optimizer)
    assert "'step' is 2.0 for 'q' and 3.0 for 'k'" in refused(checkpoint, model, optimizer, rules=MERGE)
    del source_optimizer.state[source.q]
    checkpoint.save(source, source_optimizer)
    assert "'q' has none" in refused(checkpoint, model, optimizer, rules=MERGE)
    checkpoint.save(source, take_steps(torch.optim.AdamW([{"params": source.q}, {"params": source.k, "lr": 0.5}])))
    assert "lr is 0.001 and 0.5" in refused(checkpoint, model, optimizer, rules=MERGE)
    assert checkpoint.load(model, optimizer, rules=MERGE, reset_state=["qk"]).fresh == ["qk"]
    assert not optimizer.state


def test_state_of_another_shape_follows_renames_only(tmp_path):
    source, source_optimizer = trained(torch.optim.Adafactor, a=(3, 3), b=(3, 3))
    checkpoint, rules = saved(tmp_path, source, source_optimizer), ["a -> x", "b^T -> y"]
    model, optimizer = trained(torch.optim.Adafactor, x=(3, 3), y=(3, 3))
    assert "'row_var' of 'b'" in refused(checkpoint, model, optimizer, rules=rules)
    checkpoint.load(model, optimizer, rules=rules, reset_state=["y"])
    assert_identical(optimizer.state[model.x], source_optimizer.state[source.a])
    assert model.y not in optimizer.state


@pytest.mark.parametrize(
    ("kind", "name", "start"),
    [
        (torch.optim.AdamW, "exp_avg_sq", 0.0),
        (lambda params: torch.optim.Adagrad(params, initial_accumulator_value=0.5), "sum", 0.5),
        (torch.optim.Rprop, "step_size", 0.01),
    ],
)
def test_new_rows_and_weights_start_fresh(tmp_path, kind, name, start):
    source, source_optimizer = trained(kind, wte=(3, 2))
    model, optimizer = trained(kind, 5, wte=(5, 2), head=2)
    report = saved(tmp_path, source, source_optimizer).load(model, optimizer, rules="wte -> wte, resize=0\n_ -> head")
    expected = torch.cat([source_optimizer.state[source.wte][name], torch.full((2, 2), start)])
    assert_identical(optimizer.state[model.wte][name], expected)
    assert report.fresh == ["head"]
    assert take_steps(optimizer, 1).state[model.head]["step"] == 1


def test_new_rows_of_a_master_copy_are_the_models(tmp_path):
    source, source_optimizer = trained(wte=2)
    source_optimizer.state[source.wte]["master_weight"] = master = torch.randn(2)
    model, optimizer = trained(wte=3)
    saved(tmp_path, source, source_optimizer).load(model, optimizer, rules="wte -> wte, resize=0")
    assert_identical(optimizer.state[model.wte]["master_weight"], torch.cat([master, model.wte.detach()[2:]]))


def test_state_and_options_go_by_name_and_not_by_position(tmp_path):
    source, model = (module_of(tensors(a=2, b=2, c=2)) for _ in range(2))
    groups = [{"params": [source.a], "lr": 0.1, "tag": ("x", float("inf"))}, {"params": [source.b], "lr": 0.2}]
    adam, sgd = take_steps(torch.optim.Adam(groups)), take_steps(torch.optim.SGD([source.c], momentum=0.5))
    new = [torch.optim.SGD([model.c]), torch.optim.Adam([{"params": [model.b]}, {"params": [model.a]}])]
    saved(tmp_path, source, [adam, sgd]).load(model, new)
    assert [(group["lr"], group.get("tag")) for group in new[1].param_groups] == [(0.2, None), (0.1, groups[0]["tag"])]
    assert_identical(new[1].state[model.a], adam.state[source.a])
    assert_identical(new[0].state_dict(), sgd.state_dict())


def test_another_kind_of_optimizer_or_none_is_refused(tmp_path):
    model, optimizer = trained(a=2)
    assert "saved SGD, which has no" in refused(saved(tmp_path, *trained(torch.optim.SGD, a=2)), model, optimizer)
    checkpoint = saved(tmp_path, model)
    assert "no state for the AdamW" in refused(checkpoint, model, optimizer)
    assert checkpoint.load(model, optimizer, strict=False).missing == ["optimizer 0"]
    assert checkpoint.load(model, optimizer, reset_state="**").fresh == ["a"]


def test_skipped_parameters_keep_their_state(tmp_path):
    model, optimizer = trained(steps=5, a=2, b=2)
    saved(tmp_path, *trained(a=2, b=2), skip=["b"]).load(model, optimizer, skip=["b"])
    assert [optimizer.state[param]["step"] for param in (model.a, model.b)] == [2, 5]


def test_an_optimizer_built_on_meta_follows_its_parameters(tmp_path):
    source, source_optimizer = trained(a=(2, 3))
    model = module_of({"a": torch.empty(2, 3, device="meta")})
    optimizer = torch.optim.AdamW(model.parameters())
    saved(tmp_path, source, source_optimizer).load(model, optimizer, device="cpu")
    assert_identical(optimizer.state[model.a], source_optimizer.state[source.a])


def test_a_flat_file_gives_state_to_an_optimizer(tmp_path):
    stored = tensors(fc__w=2, fc__w__moment1_0=2, fc__w__moment2_0=2)
    save_file(stored, file := tmp_path / "flat.safetensors")
    model, optimizer = trained(steps=0, net__fc__w=2)
    assert "no step count" in refused(FlexCheckpoint(file), model, optimizer, rules="** -> net.**")
    moments = {"exp_avg": stored["fc.w.moment1_0"], "exp_avg_sq": stored["fc.w.moment2_0"]}
    save_file(stored | {"fc.w.step": torch.tensor(7.0)}, file)
    FlexCheckpoint(file).load(model, optimizer, rules="** -> net.**")
    assert_identical(optimizer.state[model.net.fc.w], moments | {"step": torch.tensor(7.0)})
    save_file(stored | {"fc.w.beta2_pow_acc_0": torch.tensor([0.999**41])}, file)
    FlexCheckpoint(file).load(model, optimizer, rules="** -> net.**")
    assert_identical(optimizer.state[model.net.fc.w], moments | {"step": torch.tensor(40.0)})
    assert "the SGD cannot use" in refused(FlexCheckpoint(file), *trained(torch.optim.SGD, fc__w=2))


def test_a_torch_save_file_needs_names_for_its_numbers(tmp_path):
    source, source_optimizer = trained(q=2, k=2)
    torch.save(
        {"model": source.state_dict(), "optimizer": source_optimizer.state_dict(), "epoch": 4}, tmp_path / "a.pt"
    )
    checkpoint, (model, optimizer) = FlexCheckpoint(tmp_path / "a.pt"), trained(steps=0, qk=4)
    assert "param_names" in refused(checkpoint, model, optimizer, rules=MERGE)
    assert checkpoint.load(model, optimizer, rules=MERGE, param_names=["q", "k"]).extra == {"epoch": 4}
    moments = [state["exp_avg"] for state in source_optimizer.state.values()]
    assert_identical(optimizer.state[model.qk]["exp_avg"], torch.cat(moments))


def test_schedulers_and_generators_resume(tmp_path):
    def build():
        model, optimizer = trained(a=2)
        steps, plateau = lr_scheduler.MultiStepLR(optimizer, [1, 3, 3]), lr_scheduler.ReduceLROnPlateau(optimizer)
        return model, optimizer, {"steps": steps, "plateau": plateau}

    def draws():
        return random.gauss(), np.random.rand(), torch.rand(()).item()

    (model, optimizer, state), (other, other_optimizer, other_state) = build(), build()
    take_steps(optimizer)
    state["steps"].step()
    checkpoint = saved(tmp_path, model, optimizer, state=state, rng=True)
    expected = draws()
    checkpoint.load(other, rng=False)
    assert all(a != b for a, b in zip(draws(), expected, strict=True))
    checkpoint.load(other, other_optimizer, state=other_state)
    assert draws() == expected
    assert type(other_state["steps"].milestones) is Counter
    assert_identical(*([each.state_dict() for each in objects.values()] for objects in (other_state, state)))
    assert other_optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    assert "nearest: 'steps'" in refused(checkpoint, other, state={"step": other_state["steps"]})
    assert "without rng=True" in refused(saved(tmp_path, model), other, rng=True)


def test_an_object_that_refuses_its_state_undoes_the_others(tmp_path):
    checkpoint = saved(tmp_path, tensors(a=2), state={"x": torch.nn.Linear(2, 2), "y": torch.nn.Linear(2, 2)}, rng=True)
    state = {"x": torch.nn.Linear(2, 2), "y": torch.nn.Linear(3, 2)}
    assert "state['y'] refused" in refused(checkpoint, tensors(a=2), state=state)


def test_adamax_does_not_take_the_state_of_adam(tmp_path):
    model = module_of(tensors(a=2))
    checkpoint = saved(tmp_path, model, take_steps(torch.optim.Adam(model.parameters())))
    assert "the Adamax cannot use the state" in refused(checkpoint, model, torch.optim.Adamax(model.parameters()))


def test_a_master_copy_without_moments_leaves_torchs_adam_fresh(tmp_path):
    torch.save({"a": torch.ones(2).bfloat16(), "a.w_0": torch.ones(2)}, tmp_path / "flat.pt")
    model = module_of({"a": torch.zeros(2).bfloat16()})
    optimizer = torch.optim.AdamW(model.parameters())
    assert FlexCheckpoint(tmp_path / "flat.pt").load(model, optimizer).fresh == ["a"]
    assert take_steps(optimizer).state[model.a].keys() == {"step", "exp_avg", "exp_avg_sq"}
