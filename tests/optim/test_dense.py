import copy
import math
import mmap
import pickle

import pytest
import torch

import tilewright as tw
from tests.compare import assert_as_accurate
from tilewright.ops.sparse import batched_csr
from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.runtime import launch
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

SHAPES = [(16, 1, 3, 3), (1,), (), (0, 3), (130, 131), (10,), (256,), (3, 5), (17,), (2, 2)]
USUAL = {"SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}, "Adam": {"lr": 0.1}, "AdamW": {"lr": 0.1}}
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": torch.tensor(0.125)}),
    ("SGD", {"lr": torch.tensor([0.125])}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.1}),
    ("Adam", {"betas": (0.0, 0.0)}),
    ("AdamW", {"lr": torch.tensor(0.125).double(), "betas": tuple(torch.tensor([0.75, 0.875]).double())}),
]
each_optimizer = pytest.mark.parametrize("name", ["SGD", "AdamW"])


def random_tensors(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def make(library, name, values, **settings):
    return getattr(library.optim, name)([torch.nn.Parameter(x.clone()) for x in values], **USUAL[name] | settings)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give(optimizer, grads):
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        param.grad = None if grad is None else grad.to(param.dtype, copy=True)


def step_together(*optimizers, steps=3):
    for _ in range(steps):
        grads = [torch.randn_like(param) for param in params_of(optimizers[0])]
        for optimizer in optimizers:
            give(optimizer, grads)
            optimizer.step()


def contents(optimizer):
    return [{"param": param.detach(), **optimizer.state.get(param, {})} for param in params_of(optimizer)]


def assert_same(ours, theirs):
    torch.testing.assert_close(contents(ours), contents(theirs), check_device=False, equal_nan=True)


def assert_trains_like_torch(name, values, **settings):
    ours, theirs = make(tw, name, values, **settings), make(torch, name, values, **settings, foreach=False)
    exact = make(torch, name, [x.double() for x in values], **settings, foreach=False)
    with nan_in_empty_tensors():
        step_together(ours, theirs, exact, steps=5)
    everything = [contents(optimizer) for optimizer in (ours, theirs, exact)]
    assert [each.keys() for each in everything[0]] == [each.keys() for each in everything[1]]
    for key in everything[0][0]:
        assert_as_accurate(*(torch.cat([each[key].flatten().cpu() for each in found]) for found in everything), key)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", USUAL)
def test_wide_dtypes(name, dtype, device):
    assert_trains_like_torch(name, random_tensors(device, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_settings(name, settings, dtype, device):
    plain = {"momentum": 0, "weight_decay": 0} if name == "SGD" else {}
    assert_trains_like_torch(name, random_tensors(device, dtype), **plain | settings)


@each_optimizer
@pytest.mark.parametrize("target", GPU_TARGETS)
def test_gpu_tiles(name, target, device):
    unaligned = torch.randn(33, device=device)[1:]
    values = [*random_tensors(device, shapes=SHAPES * 3), unaligned]
    ours, theirs = (make(library, name, values) for library in (tw, torch))
    params_of(ours)[-1].data = unaligned
    with tiles_for(GPU_TARGETS[target]):
        step_together(ours, theirs)
    assert_same(ours, theirs)


@each_optimizer
@pytest.mark.parametrize("target", [None, "sm_90"])
def test_strides(name, target, device):
    def run(library):
        torch.manual_seed(1)
        wide, tall, image, row = random_tensors(device, shapes=[(40, 70), (9, 40), (4, 8, 3, 3), (40,)])
        params = [wide[:, ::2], tall, image.contiguous(memory_format=torch.channels_last), row]
        optimizer = getattr(library.optim, name)(params, **USUAL[name])
        for _ in range(3):
            params[0].grad, params[2].grad = torch.randn(40, 35, device=device), torch.randn_like(params[2])
            params[1].grad = torch.randn(40, 9, device=device).t()
            params[3].grad = torch.randn((), device=device).expand(40)
            optimizer.step()
        return wide, contents(optimizer)

    with tiles_for(GPU_TARGETS.get(target)):
        torch.testing.assert_close(run(tw), run(torch), check_device=False)


@each_optimizer
def test_offsets_beyond_32_bits(name):
    memory = mmap.mmap(-1, 2 * (2**31 + 16))
    param = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided((3, 16), (2**30, 1)).normal_()
    compact = make(tw, name, [param])
    spread = getattr(tw.optim, name)([param], **USUAL[name])
    step_together(compact, spread)
    assert_same(spread, compact)


@each_optimizer
def test_mixed_dtypes_complex_numbers_and_groups(name, device):
    values = [torch.randn(20, dtype=d, device=device) for d in (torch.float32, torch.float64, torch.complex64) * 2]
    ours, theirs = (make(library, name, values) for library in (tw, torch))
    for optimizer in (ours, theirs):
        optimizer.add_param_group({"params": [torch.ones(3, device=device)], "lr": 0.5, "weight_decay": 0})
    step_together(ours, theirs)
    assert_same(ours, theirs)


@each_optimizer
def test_gradients_that_come_and_go(name, device):
    values = random_tensors(device)
    settings = {"dampening": 0.5} if name == "SGD" else {}
    ours, theirs = (make(library, name, values, **settings) for library in (tw, torch))
    for step in range(5):
        grads = [None if step == 3 or (step + i) % 3 == 0 else torch.randn_like(x) for i, x in enumerate(values)]
        for optimizer in (ours, theirs):
            give(optimizer, grads)
            optimizer.step()
        assert_same(ours, theirs)
        torch.testing.assert_close([param.grad for param in params_of(ours)], grads, rtol=0, atol=0)


@each_optimizer
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice(name, device):
    value = torch.randn(40000, device=device)
    ours, theirs = (getattr(library.optim, name)([value.clone()] * 2, foreach=False) for library in (tw, torch))
    step_together(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize(("name", "settings"), [("SGD", {"weight_decay": 0}), ("Adam", {"amsgrad": True})])
def test_nan_and_infinity(name, settings, device):
    values = [torch.tensor([1, 1, 1, math.inf, 1], device=device)]
    ours, theirs = (make(library, name, values, **settings) for library in (tw, torch))
    for optimizer in (ours, theirs):
        give(optimizer, [torch.tensor([math.nan, math.inf, -math.inf, 1, 0], device=device)])
        optimizer.step()
    assert_same(ours, theirs)


def test_one_minus_beta_is_taken_in_float64(device):
    optimizer = make(tw, "Adam", [torch.zeros(1, device=device)], betas=(0.9, 0.99999))
    give(optimizer, [torch.ones(1, device=device)])
    optimizer.step()
    assert contents(optimizer)[0]["exp_avg_sq"].item() == pytest.approx(1e-5, rel=1e-6)
    assert params_of(optimizer)[0].item() == pytest.approx(-0.1, rel=1e-6)


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize(("saver", "loader"), [(tw, torch), (torch, tw)], ids=["to torch", "from torch"])
def test_state_dicts_are_interchangeable(name, saver, loader, device):
    first = make(saver, name, random_tensors(device))
    step_together(first)
    second = make(loader, name, [param.detach() for param in params_of(first)], lr=7.0)
    assert second.defaults.keys() == first.defaults.keys()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    step_together(first, second)
    assert_same(first, second)
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]


@pytest.mark.parametrize("name", USUAL)
def test_subclasses_and_pickles(name, device):
    optimizer = make(tw, name, random_tensors(device))
    assert isinstance(optimizer, getattr(torch.optim, name))
    step_together(optimizer)
    restored = pickle.loads(pickle.dumps(optimizer))
    step_together(optimizer, restored)
    assert_same(optimizer, restored)


@each_optimizer
def test_closures_hooks_and_versions(name, device):
    optimizer, events = make(tw, name, [torch.ones(3, device=device)]), []
    (param,) = params_of(optimizer)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        loss = param.square().sum()
        loss.backward()
        return loss

    stale = param.square().sum()
    with torch.no_grad():
        assert optimizer.step(closure) == 3
    assert events == ["before", "closure", "after"]
    assert param.max() < 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_optimizer
@pytest.mark.parametrize("compiled", [False, True])
def test_a_schedule_compiles_nothing_new(name, compiled, device):
    # Once a process has met a batched CSR tensor, this hook runs before every step.
    batched_csr._watch_optimizers()
    values = random_tensors(device)
    ours, theirs = (make(library, name, values) for library in (tw, torch))
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 0.5, total_steps=10) for each in (ours, theirs)]
    if compiled:
        torch.compiler.reset()
        eager_step = ours.step
        ours.step = torch.compile(lambda: eager_step(), backend="aot_eager")
        ours.step._wrapped_by_lr_sched = True
    step_together(ours, theirs, steps=2)
    kernels = len(launch._compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(8):
            for schedule in schedules:
                schedule.step()
            step_together(ours, theirs, steps=1)
    assert_same(ours, theirs)
    assert len(launch._compiled) == kernels


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("name", "settings"), [("SGD", {}), ("SGD", {"dampening": 0.5}), ("AdamW", {})])
def test_grad_scaler(name, settings, fused, device):
    values = random_tensors(device, shapes=[(50,), (3, 4)])
    ours, theirs = make(tw, name, values, **settings, fused=fused), make(torch, name, values, **settings)
    scalers = [torch.amp.GradScaler(device.type, init_scale=1024.0) for _ in range(2)]
    for factor in (math.inf, 1.0, math.nan, 0.5, 2.0):
        for optimizer, scaler in zip((ours, theirs), scalers, strict=True):
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params_of(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same(ours, theirs)
    torch.testing.assert_close(*([param.grad for param in params_of(each)] for each in (ours, theirs)))
    assert scalers[0].get_scale() == 256


def test_many_tensors_share_a_launch(device):
    launches = []
    with launch.observing(lambda *_: launches.append(1)):
        step_together(make(tw, "SGD", random_tensors(device, shapes=[(16 * n,) for n in range(1, 9)])), steps=1)
    assert len(launches) == 1


def test_capturable(device):
    values = random_tensors(device)
    ours = make(tw, "AdamW", values, lr=torch.tensor(0.125, device=device), capturable=True)
    theirs = make(torch, "AdamW", values, lr=0.125)
    step_together(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.gpu
@each_optimizer
def test_cuda_graph_replays_with_a_new_learning_rate(name, device):
    values, lr = random_tensors(device), torch.tensor(0.125, device=device)
    ours, theirs = make(tw, name, values, lr=lr), make(torch, name, values, lr=0.125)
    step_together(ours, theirs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    theirs.param_groups[0]["lr"] = lr.fill_(0.5).item()
    graph.replay()
    theirs.step()
    assert_same(ours, theirs)


@each_optimizer
def test_errors(name, device):
    values = [torch.ones(4, 2, device=device)]
    with pytest.raises(ValueError, match="Invalid learning rate"):
        make(tw, name, values, lr=-1.0)
    with pytest.raises(RuntimeError, match="differentiable=True"):
        make(tw, name, values, differentiable=True)

    optimizer, smaller = make(tw, name, values), make(tw, name, [values[0][0]])
    step_together(smaller)
    optimizer.load_state_dict(smaller.state_dict())
    with pytest.raises(RuntimeError, match=r"shape \[4, 2\], but its gradient or state has \[2\]"):
        step_together(optimizer)

    with pytest.raises(RuntimeError, match="single memory location"):
        step_together(getattr(tw.optim, name)([values[0][:1].expand(4, 2)]))
