"""Initialisers and averages that know nothing of keys raise, and leave the table as it was."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import tilewright as tw
from tests.tables.support import assert_whole, first_rows, new_table, step

KEYS = torch.arange(3) * 977
REMEDY = r"HashEmbedding.*update_average"


def new_model(**options):
    return nn.Sequential(new_table(**options), nn.Linear(4, 1))


def train(model, keys=KEYS):
    step(model, tw.optim.SparseAdam(model.parameters(), lr=0.1), keys)
    return model


INITIALISERS = [
    *(getattr(nn.init, f"{name}_") for name in "normal uniform trunc_normal zeros ones eye orthogonal".split()),
    *(nn.init.xavier_uniform_, nn.init.xavier_normal_, nn.init.kaiming_uniform_, nn.init.kaiming_normal_),
    lambda weight: nn.init.constant_(weight, 0.5),
    lambda weight: nn.init.sparse_(weight, 0.5),
    lambda weight: weight.data.normal_(std=0.02),
    lambda weight: weight.detach().view(-1).uniform_(),
    lambda weight: weight.data[2].zero_(),
    lambda weight: weight.data.T.chunk(2)[0].mul_(2),
    lambda weight: weight.data.__setitem__(slice(None), 1),
    lambda weight: weight.data.__imul__(0.1),
    lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    lambda weight: setattr(weight, "data", weight.data * 0.1),
    lambda weight: torch.randn(weight.shape, out=weight.data),
    lambda weight: torch._foreach_zero_([torch.ones(1), weight.data]),
]


@pytest.mark.parametrize("initialise", INITIALISERS)
def test_an_initialiser_raises(initialise):
    table = new_table()
    table(KEYS)
    for each in (table, copy.deepcopy(table), copy.deepcopy(table).double()):
        with pytest.raises(RuntimeError, match=r"HashEmbedding.*init_std"):
            each.apply(lambda module: initialise(module.weight))
        assert torch.equal(each.export().rows.float(), first_rows(KEYS))


def test_hugging_face_passes_over_a_table_unless_told_to_initialise_it():
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.table = new_table()
            self.post_init()

    class Eager(Model):
        def _init_weights(self, module):
            for parameter in module.parameters(recurse=False):
                nn.init.normal_(parameter, std=0.02)

    assert torch.equal(Model().table(KEYS), first_rows(KEYS))
    with pytest.raises(RuntimeError, match=r"HashEmbedding.*init_std"):
        Eager()


def averaged_model(**options):
    return lambda model: swa_utils.AveragedModel(model, **options).update_parameters


def of_timm(name, **options):
    return lambda model: getattr(pytest.importorskip("timm.utils"), name)(model, **options).update


def by_hand(tensors, update):
    def make(model):
        average = copy.deepcopy(model)
        return torch.no_grad()(lambda new: list(map(update, tensors(average), tensors(new))))

    return make


def floats_of_state(model):
    return [each for each in model.state_dict().values() if each.is_floating_point()]


UPDATES = [
    lambda old, new: old.mul_(0.9).add_(new, alpha=0.1),
    lambda old, new: old.data.lerp_(new.data, 0.1),
    lambda old, new: old.copy_(0.9 * old + 0.1 * new),
    lambda old, new: old.__iadd__(0.1 * new.detach()),
    lambda old, new: old.copy_(old.clone().lerp_(new, 0.1)),
    lambda old, new: old.sub_(0.1 * (old - new)),
    lambda old, new: setattr(old, "data", old.data * 0.9 + new.data * 0.1),
    lambda old, new: torch._foreach_lerp_([old], [new], 0.1),
]
AVERAGES = [
    averaged_model(),
    averaged_model(use_buffers=True),
    averaged_model(avg_fn=swa_utils.get_ema_avg_fn()),
    averaged_model(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(), use_buffers=True),
    *map(of_timm, ("ModelEma", "ModelEmaV2", "ModelEmaV3")),
    of_timm("ModelEmaV3", foreach=False),
    of_timm("ModelEmaV3", exclude_buffers=True),
    *(by_hand(tensors, update) for tensors in (nn.Module.parameters, floats_of_state) for update in UPDATES),
]


@pytest.mark.parametrize("keys", [KEYS, torch.arange(20)], ids=["same keys", "grown"])
@pytest.mark.parametrize("make", AVERAGES)
def test_an_average_by_position_raises(make, keys):
    update = make(model := train(new_model()))
    with pytest.raises(RuntimeError, match=REMEDY):
        update(train(model, keys))
    assert_whole(model[0])


@pytest.mark.parametrize("alias", [lambda weight: weight, lambda weight: weight.data, lambda weight: weight.detach()])
def test_a_compiled_average_raises_too(alias):
    torch.compiler.reset()
    average, model = new_model(), train(new_model())
    update = torch.compile(
        torch.no_grad()(lambda: alias(average[0].weight).lerp_(model[0].weight, 0.1)), backend="eager"
    )
    with pytest.raises(RuntimeError, match=REMEDY):
        update()


def test_shadow_weights_raise_once_they_are_out_of_step_or_put_to_use():
    table = new_table()
    shadow = table.weight.detach().clone()
    with pytest.raises(RuntimeError, match=REMEDY):
        table.weight.data.copy_(shadow)
    with pytest.raises(RuntimeError, match=REMEDY):
        torch.func.functional_call(table, {"weight": shadow}, KEYS)
    table(torch.arange(20))
    with pytest.raises(RuntimeError, match=REMEDY):
        shadow.lerp_(table.weight.detach(), 0.1)


def test_update_average_goes_by_key():
    model = train(new_model().append(nn.BatchNorm1d(1)))
    average = copy.deepcopy(model).eval()
    old_rows, old_head = model[0].export().rows, model[1].weight.detach().clone()
    model[0].evict(max_keys=2)
    train(model, torch.tensor([977, -5, 1954, 6, 7]))
    tw.optim.update_average(average, model, 0.75)
    keys, expected = model[0].export()
    assert keys.tolist() == average[0].keys().tolist() == [-5, 6, 7, 977, 1954]
    expected[3:] = 0.75 * old_rows[1:] + 0.25 * expected[3:]
    torch.testing.assert_close(average[0](keys), expected)
    torch.testing.assert_close(average[1].weight, 0.75 * old_head + 0.25 * model[1].weight)
    torch.testing.assert_close(list(average.buffers()), list(model.buffers()))


def test_update_average_refuses_another_model_before_it_writes():
    average = new_model()
    with pytest.raises(ValueError, match=r"'2.bias' is missing in the average"):
        tw.optim.update_average(average, train(new_model().append(nn.Linear(1, 1))), 0.5)
    with pytest.raises(ValueError, match="decay"):
        tw.optim.update_average(average, train(new_model()), 99)
    assert not len(average[0])


@pytest.mark.parametrize("wrap", [tw.nn.data_parallel, torch.compile, lambda m: torch.compile(nn.DataParallel(m))])
def test_update_average_looks_through_wrappers(wrap):
    average, model = new_model(), train(new_model())
    tw.optim.update_average(average, wrap(model), 0)
    torch.testing.assert_close(average.eval()(KEYS), model(KEYS))


def test_update_average_needs_32_bits_for_what_is_trained():
    model = new_model().bfloat16()
    model[0].insert(KEYS, torch.ones(3, 4))
    average = copy.deepcopy(model)
    model[0].insert(KEYS, torch.full((3, 4), 2.0))
    with pytest.raises(ValueError, match=r"'0.weight' has 16 bits.*float\(\)"):
        tw.optim.update_average(average, model, 0.999)
    model[1].requires_grad_(False)
    average[0].float()
    tw.optim.update_average(average, model, 0.999)
    torch.testing.assert_close(average[0].export().rows, torch.full((3, 4), 1.001))


def test_copies_of_state_dicts_with_equal_keys_may_be_summed_in_place():
    first, second = train(new_table()), train(new_table(seed=4))
    total = copy.deepcopy(first.state_dict())
    total["weight"] += second.state_dict()["weight"]
    assert torch.equal(total["weight"], first.export().rows + second.export().rows)
    with pytest.raises(RuntimeError, match=REMEDY):
        total["weight"] += train(new_table(), KEYS + 1).state_dict()["weight"]


def test_numpy_may_read_the_weight_and_not_write_it():
    with pytest.raises(ValueError, match="read-only"):
        new_table().weight.detach().numpy()[:] = 1


def test_a_pickled_weight_keeps_the_users_attributes():
    table = new_table()
    table.weight.no_weight_decay = True
    assert pickle.loads(pickle.dumps(table)).weight.no_weight_decay


def test_gradient_steps_by_hand_and_casts_still_write():
    table = new_table()
    table(KEYS).sum().backward()
    table.weight.data -= table.weight.grad
    table.weight.data.add_(table.weight.grad, alpha=-1)
    torch.optim.SGD(table.parameters(), lr=1, foreach=True).step()
    table.weight.data = table.weight.data.to(torch.float64)
    torch.testing.assert_close(table(KEYS), (first_rows(KEYS) - 3).double(), rtol=1e-6, atol=1e-6)


def test_a_state_dict_may_be_edited_blended_by_equal_keys_and_saved_plainly():
    first, second = train(new_table()), train(new_table(seed=4))
    state, other = first.state_dict(), second.state_dict()
    expected = first.export().rows + 2 * second.export().rows
    other["weight"].mul_(2)
    first.load_state_dict(state | {"weight": state["weight"] + other["weight"]})
    assert torch.equal(first(KEYS), expected)
    torch.save([state, first.weight], file := io.BytesIO())
    loaded, weight = torch.load(io.BytesIO(file.getvalue()))
    assert (type(loaded["weight"]), type(weight)) == (torch.Tensor, nn.Parameter)
    torch.testing.assert_close(safetensors.torch.load(safetensors.torch.save(state)), loaded)
    plain = copy.deepcopy(nn.Embedding.from_pretrained(state["weight"], freeze=False))
    assert type(plain.weight) is nn.Parameter
