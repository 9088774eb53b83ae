import copy

import pytest
import torch

import tilewright as tw
from tests.compare import assert_as_accurate
from tilewright.runtime.launch import observing

MASTER = "master_weight"
SETTINGS = {
    "SGD": {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 1e-3, "amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"lr": 1e-3},
    "SparseAdam": {"lr": 1e-3, "weight_decay": 0.01},
}
each_optimizer = pytest.mark.parametrize("name", ["SGD", "AdamW", "SparseAdam"])


def make(name, values, library=tw, **settings):
    param = torch.nn.Parameter(values.detach().clone())
    return param, getattr(library.optim, name)([param], **SETTINGS[name] | settings)


def weights(device, dtype=torch.bfloat16):
    return torch.randn(33, 7, device=device).to(dtype)


def step(*runs, steps=3):
    for _ in range(steps):
        grad = torch.randn_like(runs[0][0])
        for param, optimizer in runs:
            param.grad = grad.to(param.dtype, copy=True)
            optimizer.step()


def contents(run):
    param, optimizer = run
    return {"param": param.detach(), **optimizer.state[param]}


def trained(name, device, library=tw):
    run = make(name, weights(device), library)
    step(run)
    return run


def assert_identical(run, other):
    torch.testing.assert_close(contents(run), contents(other), rtol=0, atol=0)


def model_of(run):
    return torch.nn.ParameterDict({"w": run[0]})


@pytest.mark.parametrize(
    ("name", "dtype", "grad_dtype"),
    [
        ("SGD", torch.bfloat16, torch.bfloat16),
        ("SGD", torch.float16, torch.float32),
        ("Adam", torch.float16, torch.float16),
        ("AdamW", torch.bfloat16, torch.bfloat16),
        ("AdamW", torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_the_master_follows_a_float32_run(device, name, dtype, grad_dtype):
    values = weights(device, dtype)
    runs = make(name, values), make(name, values.float(), torch), make(name, values.double(), torch)
    runs[0][0].grad_dtype = grad_dtype
    for _ in range(5):
        # The square of such a gradient is zero in float16.
        grad = (1e-4 * torch.randn(values.shape, device=device)).to(grad_dtype)
        for param, optimizer in runs:
            param.grad = grad.to(param.grad_dtype)
            optimizer.step()
    ours, theirs, exact = map(contents, runs)
    assert torch.equal(ours["param"], ours[MASTER].to(dtype))
    ours["param"] = ours.pop(MASTER)
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert_as_accurate(ours[key].cpu(), theirs[key].cpu(), exact[key].cpu(), key)


def test_steps_below_the_last_place_add_up_in_one_launch_each(device):
    param, optimizer = make("SGD", torch.ones(7, 5, device=device).bfloat16(), lr=2**-10, momentum=0, weight_decay=0)
    param.grad, launches = torch.ones(5, 7, device=device).bfloat16().t(), []
    with observing(lambda *_: launches.append(1)):
        for _ in range(256):
            optimizer.step()
    assert (param.unique().item(), len(launches)) == (0.75, 256)


@each_optimizer
def test_a_weight_that_was_written_overrules_its_master(device, name):
    param, optimizer = trained(name, device)
    master = optimizer.state[param][MASTER]
    before, is_clamped = master.clone(), param.abs() > 0.5
    param.data.clamp_(-0.5, 0.5)
    expected = torch.where(is_clamped, param, before)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert torch.equal(master, expected)
    assert torch.equal(param, expected.bfloat16())


@each_optimizer
def test_every_way_of_resuming_is_exact(device, name, tmp_path):
    first = trained(name, device)
    loaded, flexed, copied = make(name, first[0]), make(name, weights(device)), copy.deepcopy(first)
    loaded[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    tw.checkpoint.FlexCheckpoint(tmp_path / "run").save(model_of(first), first[1])
    tw.checkpoint.FlexCheckpoint(tmp_path / "run").load(model_of(flexed), flexed[1])
    step(first, loaded, flexed, copied)
    for other in (loaded, flexed, copied):
        assert_identical(first, other)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("by_checkpoint", [False, True])
def test_to_torch_and_back(device, name, by_checkpoint, tmp_path):
    """Torch's optimizer carries a master that it never updates."""
    ours = trained(name, device)
    theirs = make(name, ours[0], torch)
    theirs[1].load_state_dict(copy.deepcopy(ours[1].state_dict()))
    theirs[1].param_groups[0]["lr"] = 0.1
    step(theirs)
    back, wide = make(name, theirs[0]), make(name, theirs[0].float())
    if by_checkpoint:
        tw.checkpoint.FlexCheckpoint(tmp_path / "run").save(model_of(theirs), theirs[1])
        tw.checkpoint.FlexCheckpoint(tmp_path / "run").load(model_of(back), back[1])
    else:
        back[1].load_state_dict(copy.deepcopy(theirs[1].state_dict()))
    wide[1].load_state_dict(copy.deepcopy(theirs[1].state_dict()))
    step(back, wide)
    found = contents(back)
    torch.testing.assert_close(found | {"param": found[MASTER]}, contents(wide) | {MASTER: wide[0].detach()})
    assert MASTER not in contents(wide)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_torchs_own_state_gains_a_master(device, name):
    theirs = trained(name, device, torch)
    ours, wide = make(name, theirs[0]), make(name, theirs[0].float(), torch)
    for _, optimizer in (ours, wide):
        optimizer.load_state_dict(copy.deepcopy(theirs[1].state_dict()))
    step(ours, wide)
    found = contents(ours)
    found["param"] = found.pop(MASTER)
    torch.testing.assert_close(found, contents(wide), check_device=False)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_checkpoint_with_only_a_master(device, name, dtype, tmp_path):
    master = weights(device, torch.float32)
    torch.save({"w": master.bfloat16(), "w.w_0": master}, tmp_path / "flat.pt")
    run = make(name, weights(device, dtype))
    tw.checkpoint.FlexCheckpoint(tmp_path / "flat.pt").load(model_of(run), run[1], cast=True)
    fresh = make(name, master if dtype == torch.bfloat16 else master.bfloat16().float())
    step(run, fresh)
    assert (MASTER in contents(run)) == (dtype == torch.bfloat16)
    torch.testing.assert_close(contents(run).get(MASTER, run[0]), fresh[0])


def test_loss_scaling_in_the_kernel_loses_no_small_gradient(device):
    param, optimizer = make("SGD", torch.zeros(4, device=device).half(), lr=1.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**16)
    for factor in (torch.inf, 2.0**-30):
        optimizer.zero_grad()
        scaler.scale(factor * param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[param][MASTER].tolist() == [-(2.0**-30)] * 4
