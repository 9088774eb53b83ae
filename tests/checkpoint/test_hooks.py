"""Modules' own loading code. The reference is what torch's `load_state_dict` makes of the same state dict."""

import copy
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tilewright as tw
from tests.checkpoint.support import assert_identical, flip_byte, refused, saved, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm.*deprecated|quantization|reduce_range)")


def torch_file(tmp_path, contents):
    torch.save(contents, tmp_path / "weights.pt")
    return FlexCheckpoint(tmp_path / "weights.pt")


def hooked(hook, module=None):
    """`hook` gets the module, its state dict and its prefix."""
    module = module or nn.Linear(2, 2)
    module.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: hook(module, state, prefix))
    return module


def renames(_, state, prefix):
    if f"{prefix}kernel" in state:
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")


def joins(_, state, prefix):
    state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}top"), state.pop(f"{prefix}bottom")])


def doubles_in_place(_, state, prefix):
    state[f"{prefix}weight"].mul_(2)


def pads_with_own_rows(module, state, prefix):
    state[f"{prefix}weight"] = torch.cat([state[f"{prefix}weight"], module.weight[1:]])


def assigns_data(module, state, prefix):
    module.weight.data = state[f"{prefix}weight"]


def replaces(module, state, prefix):
    module.weight = nn.Parameter(state[f"{prefix}weight"])


def registers(module, state, prefix):
    module.register_buffer("mask", torch.empty_like(state[f"{prefix}mask"]))


class ByHand(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data.copy_(state[f"{prefix}w"].T)


class Derives(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state.setdefault(f"{prefix}bias", torch.zeros(2))
        super()._load_from_state_dict(state, prefix, *rest)
        self.bias.data += self.weight.sum()


class Flipped(nn.Linear):
    """Its first version kept the weight transposed."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def forgiving():
    def forgive(_, keys):
        keys.missing_keys.remove(next(key for key in keys.missing_keys if key.endswith("bias")))
        keys.unexpected_keys.clear()

    module = nn.Linear(2, 2)
    module.register_load_state_dict_post_hook(forgive)
    return module


def quantization_aware(batches=0):
    model = nn.Sequential(nn.Linear(2, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    for _ in range(batches):
        model(torch.randn(4, 2))
    return model


def observed(observer):
    observer(torch.randn(9))
    return observer


def scalar():
    module = nn.Module()
    module.register_buffer("count", torch.zeros(()))
    return module


def old_batch_norm():
    return tensors(weight=2, bias=2, running_mean=2, running_var=2)


def old_spectral_norm():
    weight = torch.randn(2, 2)
    return tensors(bias=2, weight_u=2) | {"weight_orig": weight, "weight": weight / 2}


CASES = {
    "batch norm": (old_batch_norm, lambda: nn.BatchNorm1d(2)),
    "our batch norm": (old_batch_norm, lambda: tw.nn.BatchNorm2d(2)),
    "instance norm": (old_batch_norm, lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True)),
    "weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(2, 2, bias=False)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)),
    ),
    "spectral norm": (old_spectral_norm, lambda: nn.utils.spectral_norm(nn.Linear(2, 2))),
    "observers": (lambda: quantization_aware(1), quantization_aware),
    "histogram": (lambda: observed(quantization.HistogramObserver()), quantization.HistogramObserver),
    "lazy": (
        lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)),
        lambda: nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()),
    ),
    "scalar": (lambda: tensors(count=1), scalar),
    "hooked scalar": (lambda: tensors(count=1), lambda: hooked(renames, scalar())),
    "rename": (lambda: tensors(kernel=(2, 2), bias=2), lambda: hooked(renames)),
    "drop": (lambda: tensors(weight=(2, 2), bias=2, old=1), lambda: hooked(lambda _, state, at: state.pop(f"{at}old"))),
    "join": (lambda: tensors(top=(1, 2), bottom=(1, 2), bias=2), lambda: hooked(joins)),
    "in place": (lambda: nn.Linear(2, 2), lambda: hooked(doubles_in_place)),
    "pad": (lambda: tensors(weight=(1, 2), bias=2), lambda: hooked(pads_with_own_rows)),
    "data": (lambda: nn.Linear(5, 2), lambda: hooked(assigns_data)),
    "replace": (lambda: nn.Linear(5, 2), lambda: hooked(replaces)),
    "register": (lambda: tensors(weight=(2, 2), bias=2, mask=3), lambda: hooked(registers)),
    "by hand": (lambda: tensors(w=(2, 2)), lambda: ByHand(2, 2)),
    "derive": (lambda: tensors(weight=(2, 2)), lambda: Derives(2, 2)),
    "old version": (lambda: nn.Linear(2, 2), lambda: Flipped(2, 2)),
    "no version": (lambda: tensors(weight=(2, 2), bias=2), lambda: Flipped(2, 2)),
    "current version": (lambda: Flipped(2, 2), lambda: Flipped(2, 2)),
    "post-hook": (lambda: tensors(weight=(2, 2), old=1), forgiving),
}


def nested(source):
    """The state dict of a model that has `source` as its child 0."""
    if isinstance(source, nn.Module):
        return nn.Sequential(source).state_dict()
    return {f"0.{key}": value for key, value in source.items()}


def fingerprint(model):
    return [
        (name, id(each), type(each), None if nn.parameter.is_lazy(each) else (each.tolist(), each._version))
        for name, each in model.state_dict(keep_vars=True).items()
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_module_gets_what_torch_gives_it_and_only_from_a_load_that_is_accepted(tmp_path, case):
    make_source, make_model = CASES[case]
    state, models = nested(make_source()), []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(nn.Sequential(make_model()))
    model, reference = models
    checkpoint, before = torch_file(tmp_path, state), fingerprint(model)
    assert checkpoint.plan(model).problems == []
    with pytest.raises(CheckpointError, match="no RNG state"):
        checkpoint.load(model, rng=True)
    assert fingerprint(model) == before
    report = checkpoint.load(model)
    reference.load_state_dict(state)
    assert report.missing == report.unexpected == []
    assert_identical(model.state_dict(), reference.state_dict())
    assert [kind for _, _, kind, _ in fingerprint(model)] == [kind for _, _, kind, _ in fingerprint(reference)]


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper, tw.nn.MixedPrecision])
def test_hooks_and_versions_work_through_wrappers(tmp_path, wrap):
    source = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), Flipped(2, 2), nn.Linear(2, 2))
    inner = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), Flipped(2, 2), Flipped(2, 2))
    model = hooked(lambda *_: None, nn.Sequential(wrap(inner)))
    torch_file(tmp_path, nn.DataParallel(nn.Sequential(torch.compile(source))).state_dict()).load(model)
    assert_identical([each.weight for each in inner], [source[0].weight, source[1].weight, source[2].weight.T])


def test_a_version_follows_a_rename_and_a_rule_may_convert_in_its_place(tmp_path):
    source = nn.ModuleDict({"new": Flipped(2, 2), "old": nn.Linear(2, 2), "ruled": nn.Linear(2, 2)})
    model = nn.ModuleDict({name: Flipped(2, 2) for name in ("old", "new", "ruled")})
    rules = ["new.* -> x.*", "old.* -> new.*", "x.* -> old.*", "ruled.weight^T -> ruled.weight"]
    torch_file(tmp_path, source.state_dict()).load(model, rules=rules)
    expected = [source.new.weight, source.old.weight.T, source.ruled.weight.T]
    assert_identical([each.weight for each in model.values()], expected)


def test_current_keys_without_versions_are_not_taken_for_old_ones(tmp_path):
    source, model = Flipped(2, 2), Flipped(2, 2)
    saved(tmp_path, dict(source.state_dict())).load(model)
    assert_identical(model.weight, source.weight)
    save_file(quantization.MinMaxObserver(eps=0.25).state_dict(), tmp_path / "observer.safetensors")
    FlexCheckpoint(tmp_path / "observer.safetensors").load(observer := quantization.MinMaxObserver())
    assert observer.eps == 0.25
    saved(tmp_path, old_batch_norm()).load(nn.BatchNorm1d(2))


def test_a_users_hook_is_told_no_version_where_torch_tells_none(tmp_path):
    model, told = nn.Linear(2, 2), []
    model.register_load_state_dict_pre_hook(lambda _, state, prefix, metadata, *rest: told.append(metadata))
    torch_file(tmp_path, dict(model.state_dict())).load(model)
    assert told == [{}, {}]


def test_a_save_records_the_versions_of_modules(tmp_path):
    checkpoint = saved(tmp_path, nn.DataParallel(nn.Sequential(torch.compile(Flipped(2, 2)))))
    current, old = nn.Sequential(Flipped(2, 2)), nn.Sequential(nn.Linear(2, 2))
    checkpoint.load(current)
    checkpoint.load(old)
    assert_identical(current[0].weight, old[0].weight)
    saved(tmp_path, old).load(current)
    assert_identical(current[0].weight, old[0].weight.T)


def test_what_torch_refuses_is_refused(tmp_path):
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    assert "'num_batches_tracked'" in refused(torch_file(tmp_path, state), nn.BatchNorm1d(2))
    norm = nn.Sequential(nn.InstanceNorm1d(2, affine=True))
    assert "code of '0' refused" in refused(torch_file(tmp_path, nested(old_batch_norm())), norm, strict=False)
    assert "KeyError: 'top'" in refused(saved(tmp_path, nn.Linear(2, 2)), hooked(joins))
    message = refused(saved(tmp_path, tensors(kernel=(3, 2), other=2)), hooked(renames))
    for part in ("wrong shape: 'weight' is [2, 2], and the checkpoint's own 'kernel'", "gives 'bias'", "no 'other'"):
        assert part in message


def test_a_rehearsal_leaves_no_trace(tmp_path):
    model = nn.Linear(2, 2)
    model.log, model.config, weight = {"loads": []}, types.SimpleNamespace(step=0), model.weight
    model.counts = np.zeros(2)

    def meddles(_, state, prefix):
        model.log["loads"].append(torch.rand(1))
        model.config.step = model.step = int(state.pop("step"))
        model.child, model.kept = nn.ReLU(), state["bias"]
        weight.data.zero_()
        model.counts += 1

    stored = tensors(weight=(2, 2), bias=2) | {"step": torch.tensor(7)}
    checkpoint = saved(tmp_path, stored)
    refused(checkpoint, hooked(meddles, model), rng=True)
    assert (model.log, model.config.step, hasattr(model, "step"), [*model.children()]) == ({"loads": []}, 0, False, [])
    assert model.counts.tolist() == [0, 0]
    checkpoint.load(model)
    assert model.counts.tolist() == [1, 1]
    assert (len(model.log["loads"]), model.config.step, model.step, type(model.kept)) == (1, 7, 7, torch.Tensor)
    assert_identical([model.weight.data, model.kept], [stored["weight"], stored["bias"]])


@pytest.mark.parametrize("case", ["rename", "drop", "join", "observers"])
def test_damage_to_what_a_hook_gets_is_refused(tmp_path, case):
    make_source, make_model = CASES[case]
    checkpoint = saved(tmp_path, make_source())
    flip_byte(next(checkpoint.path.glob("weights*")))
    assert "damaged" in refused(checkpoint, make_model())


def test_a_plan_reads_nothing_that_hooks_only_move(tmp_path):
    checkpoint = saved(tmp_path, tensors(kernel=(2, 2), old=1))
    next(checkpoint.path.glob("weights*")).unlink()
    model = hooked(
        lambda module, state, _: state.update(bias=module.bias, weight=state.pop("kernel")) or state.pop("old")
    )
    rows = [(row.key, row.action, row.sources) for row in checkpoint.plan(model).rows]
    assert rows == [("weight", "load", ("kernel",)), ("bias", "keep", ()), ("old", "hook", ("old",))]


@pytest.mark.parametrize("options", [{"skip": "weight"}, {"only": "bias"}, {"rules": "_ -> weight\nweight -> _"}])
def test_what_is_left_out_stays_whatever_a_hook_makes_of_it(tmp_path, options):
    source, model = nn.Linear(2, 2), hooked(doubles_in_place)
    weight = model.weight.clone()
    saved(tmp_path, source).load(model, **options)
    assert_identical([model.weight, model.bias], [weight, source.bias])
    model = hooked(lambda module, *_: module.weight.data.zero_())
    assert "would change 'weight'" in refused(saved(tmp_path, source), model, **options)


@pytest.mark.parametrize("case", ["batch norm", "weight norm", "join"])
def test_a_model_on_meta_gets_memory(tmp_path, case):
    make_source, make_model = CASES[case]
    state, reference = nested(make_source()), nn.Sequential(make_model())
    with torch.device("meta"):
        model = nn.Sequential(make_model())
    torch_file(tmp_path, state).load(model, device="cpu")
    reference.load_state_dict(state)
    assert_identical(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("case", ["weight norm", "observers", "lazy", "data", "replace"])
def test_optimizer_state_follows(tmp_path, case):
    source, model = (make() for make in CASES[case])
    trained, optimizer = take_steps(torch.optim.Adam(source.parameters())), torch.optim.Adam(model.parameters())
    assert saved(tmp_path, source, trained).load(model, optimizer).fresh == []
    assert_identical(optimizer.state_dict(), trained.state_dict())
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_optimizer_state_of_a_computed_weight_must_be_reset(tmp_path):
    source, model = nn.Linear(2, 2), hooked(doubles_in_place)
    checkpoint = saved(tmp_path, source, take_steps(torch.optim.Adam(source.parameters())))
    optimizer = torch.optim.Adam(model.parameters())
    assert "computes 'weight'" in refused(checkpoint, model, optimizer)
    assert checkpoint.load(model, optimizer, reset_state="weight").fresh == ["weight"]


@pytest.mark.parametrize("case", ["batch norm", "weight norm", "scalar", "rename", "drop"])
def test_an_export_undoes_a_migration(tmp_path, case):
    make_source, make_model = CASES[case]
    original, model, again = nested(make_source()), nn.Sequential(make_model()), nn.Sequential(make_model())
    file = FlexCheckpoint(tmp_path / "out.safetensors").export(model, like=torch_file(tmp_path, original))
    assert {key: each.shape for key, each in load_file(file).items()} == {k: v.shape for k, v in original.items()}
    again.load_state_dict(load_file(file))
    assert_identical(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("case", ["join", "in place", "data", "by hand", "old version", "post-hook"])
def test_an_export_refuses_what_it_cannot_undo(tmp_path, case):
    make_source, make_model = CASES[case]
    like = torch_file(tmp_path, nested(make_source()))
    with pytest.raises(CheckpointError, match="cannot hold the model"):
        FlexCheckpoint(tmp_path / "out.safetensors").export(nn.Sequential(make_model()), like=like)
    assert not (tmp_path / "out.safetensors").exists()


def test_a_models_own_load_state_dict_is_asked_when_the_keys_do_not_fit(tmp_path):
    class Wrapper(nn.Sequential):
        def load_state_dict(self, state, *arguments, **options):
            return super().load_state_dict({f"0.{key}": value for key, value in state.items()}, *arguments, **options)

    source, model = nn.Linear(2, 2), Wrapper(nn.Linear(2, 2))
    assert "gives '0.bias'" in refused(saved(tmp_path, {"weight": source.weight}), model)
    saved(tmp_path, source).load(model)
    assert_identical(model[0].state_dict(), source.state_dict())


def test_a_hook_may_know_module_as_a_former_child(tmp_path):
    source = nn.ModuleDict({"module": nn.Linear(2, 2, bias=False)})
    model = hooked(
        lambda _, state, __: state.update({"inner.weight": state.pop("module.weight")}),
        nn.ModuleDict({"inner": copy.deepcopy(source.module)}),
    )
    model.inner.reset_parameters()
    saved(tmp_path, source).load(model)
    assert_identical(model.inner.weight, source.module.weight)


class Labelled(nn.Linear):
    label = ""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}label"] = self.label

    def _load_from_state_dict(self, state, prefix, *rest):
        self.label = state.pop(f"{prefix}label")
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_takes_back_an_entry_that_is_no_tensor(tmp_path):
    source, model = (nn.Sequential(Labelled(2, 2)) for _ in range(2))
    source[0].label = "trained"
    saved(tmp_path, source).load(model)
    assert_identical(model.state_dict(), source.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_loads_torchs_file(tmp_path):
    def build():
        model = nn.Sequential(quantization.QuantStub(), nn.Conv1d(2, 2, 1), nn.Linear(4, 4), quantization.DeQuantStub())
        model.qconfig = quantization.default_qconfig
        (model := quantization.prepare(model.eval()))(inputs)
        return quantization.convert(model)

    inputs = torch.randn(3, 2, 4)
    source, model = build(), build()
    torch.save(source.state_dict(), tmp_path / "int8.pt")
    FlexCheckpoint(tmp_path / "int8.pt").load(model)
    assert_identical(model(inputs), source(inputs))
