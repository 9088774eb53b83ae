import copy
import io

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tests.optim.sparse_support import WIDTH, random_gradient, sparse, table, twin
from tilewright.runtime import launch

BOTH = [tw.optim.SparseAdam, tw.optim.SparseAdamAsync]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def step_together(optimizers, steps=3):
    params = [optimizer.param_groups[0]["params"][0] for optimizer in optimizers]
    for _ in range(steps):
        grad = random_gradient(params[0])
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.to(param.dtype, copy=True)
            optimizer.step()


@pytest.mark.parametrize("maximize", [False, True])
def test_200_steps_match_torch_on_its_own_embedding(device, maximize):
    models = [torch.nn.Embedding(50, WIDTH, padding_idx=1, sparse=True, device=device)]
    models.append(copy.deepcopy(models[0]))
    start = models[0].weight.detach().clone()
    ours = tw.optim.SparseAdam(models[0].parameters(), lr=0.01, maximize=maximize)
    theirs = torch.optim.SparseAdam(models[1].parameters(), lr=0.01, maximize=maximize)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.99) for each in (ours, theirs)]
    for _ in range(200):
        ids, target = (torch.rand(8, 12, device=device) ** 3 * 40).long(), torch.randn(8, 12, WIDTH, device=device)
        for model, optimizer, schedule in zip(models, (ours, theirs), schedules, strict=True):
            optimizer.zero_grad()
            (model(ids) - target).square().mean().backward()
            optimizer.step()
            schedule.step()
    assert_close(models[0].weight, models[1].weight, rtol=0, atol=1e-5)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert torch.equal(models[0].weight[40:], start[40:])


@pytest.mark.parametrize("kind", ["adam", "async", "rmsprop"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_each_update_matches_its_formula(device, kind, dtype, tolerance):
    param, (lr, beta1, beta2, eps, decay) = table(dtype=dtype, device=device), (0.01, 0.8, 0.95, 1e-3, 0.3)
    extra = {"sparse_rmsprop": True} if kind == "rmsprop" else {}
    optimizer = BOTH[kind != "adam"]([param], lr, (beta1, beta2), eps, weight_decay=decay, **extra)
    w = param.detach().double().clone()
    m, v, t = torch.zeros_like(w), torch.zeros_like(w), 0
    for number in range(40):
        param.grad = random_gradient(param, 30 if number % 4 else 0)
        optimizer.step()
        t += kind == "adam" or param.grad._nnz() > 0
        grad = param.grad.double().coalesce()
        rows, g = grad.indices()[0], grad.values()
        v[rows] = beta2 * v[rows] + (1 - beta2) * g**2
        w[rows] *= 1 - lr * decay
        if kind == "rmsprop":
            m[rows] = beta1 * m[rows] + lr * g / (v[rows] + eps).sqrt()
            w[rows] -= m[rows]
        elif t:
            m[rows] = beta1 * m[rows] + (1 - beta1) * g
            w[rows] -= lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t) * m[rows] / (v[rows].sqrt() + eps)
    state = optimizer.state[param]
    assert state["step"] == t == (40 if kind == "adam" else 30)
    found = [each.double() for each in (param.detach(), state["exp_avg"], state["exp_avg_sq"])]
    assert_close(found, [w, m, v], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("optimizer_class", "steps"), [(BOTH[0], 2), (BOTH[1], 1)])
def test_an_empty_or_missing_gradient_changes_no_row(optimizer_class, steps):
    model = torch.nn.Embedding(9, WIDTH, padding_idx=0, sparse=True)
    optimizer = optimizer_class(model.parameters(), weight_decay=0.1)
    optimizer.step()
    assert not optimizer.state
    step_together([optimizer], 1)
    state = optimizer.state[model.weight]
    before = copy.deepcopy([model.weight, state["exp_avg"], state["exp_avg_sq"]])
    optimizer.zero_grad()
    optimizer.step()
    model(torch.zeros(4, dtype=torch.int64)).sum().backward()
    optimizer.step()
    assert_close([model.weight, state["exp_avg"], state["exp_avg_sq"]], before, rtol=0, atol=0)
    assert state["step"] == steps


@pytest.mark.parametrize("optimizer_class", BOTH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dense_parameters_get_the_bits_of_adamw(device, optimizer_class, dtype):
    rows, dense = table(device=device), table(dtype=dtype, device=device)
    other = twin(dense)
    ours, adamw = optimizer_class([rows, dense], 0.1, weight_decay=0.2), tw.optim.AdamW([other], 0.1, weight_decay=0.2)
    for _ in range(3):
        rows.grad, dense.grad = random_gradient(rows), torch.randn_like(dense)
        other.grad = dense.grad.clone()
        ours.step()
        adamw.step()
        ours.load_state_dict(saved(ours.state_dict()))
    assert torch.equal(dense, other)
    assert_close(ours.state[dense], adamw.state[other], rtol=0, atol=0)


def test_a_gradient_may_turn_dense_and_back():
    param = table()
    optimizer = tw.optim.SparseAdam([param])
    ones = torch.ones_like(param)
    for grad in (ones.to_sparse(1), ones, ones.to_sparse(1)):
        param.grad = grad
        optimizer.step()
    assert optimizer.state[param]["step"] == 3
    assert_close(optimizer.state[param]["exp_avg"], ones * (1 - 0.9**3))


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_with_several_sparse_dimensions(transposed):
    param = torch.nn.Parameter(torch.randn(4, 6).t() if transposed else torch.randn(6, 4))
    other, index = twin(param), torch.randint(4, (6, 7))
    for each, library in ((param, tw), (other, torch)):
        each.gather(1, index, sparse_grad=True).square().sum().backward()
        library.optim.SparseAdam([each], lr=0.1).step()
    assert_close(param, other)


@pytest.mark.parametrize(("first", "second"), [(tw, torch), (torch, tw)], ids=["to-torch", "from-torch"])
def test_state_dicts_interchange_with_torch(device, first, second):
    param = table(device=device)
    source = first.optim.SparseAdam([param], lr=0.05, betas=(0.8, 0.9))
    step_together([source])
    other = twin(param)
    target = second.optim.SparseAdam([other])
    target.load_state_dict(saved(source.state_dict()))
    step_together([source, target])
    assert_close(other, param)
    assert target.state[other]["step"] == 6


def test_options_that_torch_lacks_survive_its_state_dict():
    param = table()
    optimizer = tw.optim.SparseAdamAsync([{"params": [param], "weight_decay": 0.5}], sparse_rmsprop=True)
    optimizer.load_state_dict(torch.optim.SparseAdam([param], lr=0.3).state_dict())
    group = optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"], group["sparse_rmsprop"]) == (0.3, 0.5, True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_resumed_16_bit_run_is_bit_identical(device, dtype):
    param = table(dtype=dtype, device=device)
    source = tw.optim.SparseAdam([param])
    step_together([source])
    source.state[param]["exp_avg"][-1] = 1.0001
    other = twin(param)
    target = tw.optim.SparseAdam([other])
    target.load_state_dict(saved(source.state_dict()))
    assert_close(target.state[other], source.state[param], rtol=0, atol=0)
    assert target.state[other]["exp_avg"].dtype == torch.float32
    step_together([source, target, copied := copy.deepcopy(source)], 10)
    assert torch.equal(other, param) and torch.equal(copied.param_groups[0]["params"][0], param)


def test_torchs_16_bit_moments_are_widened():
    param = table(dtype=torch.bfloat16)
    theirs, ours = torch.optim.SparseAdam([param]), tw.optim.SparseAdam([param])
    step_together([theirs])
    ours.load_state_dict(saved(theirs.state_dict()))
    step_together([ours])
    assert (ours.state[param]["step"], ours.state[param]["exp_avg_sq"].dtype) == (6, torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
def test_new_steps_and_rates_compile_nothing(compiled):
    torch.compiler.reset()
    param = table(dtype=torch.bfloat16)
    optimizer = tw.optim.SparseAdam([param])
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager") if compiled else optimizer.step
    param.grad = random_gradient(param)
    step()
    kernels = len(launch._compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for number in range(1, 20):
            optimizer.param_groups[0]["lr"] = 1 / number if number % 2 else torch.tensor(0.1)
            param.grad = random_gradient(param, 10 * number)
            step()
    assert (len(launch._compiled), optimizer.state[param]["step"]) == (kernels, 20)


def test_an_id_out_of_range_changes_nothing():
    param = table()
    before, optimizer = param.detach().clone(), tw.optim.SparseAdam([param])
    param.grad = sparse([1, 20], torch.ones(2, WIDTH), param.shape)
    with pytest.raises(IndexError, match="id 20 is out of range for a table of 20 rows"):
        optimizer.step()
    assert torch.equal(param, before) and optimizer.state[param]["step"] == 0


def test_a_step_invalidates_an_earlier_graph():
    param = table()
    loss = param.square().sum()
    step_together([tw.optim.SparseAdam([param])], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("optimizer_class", BOTH)
def test_bad_options_raise(optimizer_class):
    for options in ({"weight_decay": -1}, {"lr": 0}, {"betas": (0.9, 1)}):
        with pytest.raises(ValueError, match="Invalid"):
            optimizer_class([table()], **options)
    with pytest.raises(ValueError, match="Invalid weight_decay"):
        optimizer_class([{"params": [table()], "weight_decay": -1}])


def test_a_hash_table_trains_alike_whatever_its_row_numbers(device):
    tables = [tw.nn.HashEmbedding(WIDTH, capacity=4, seed=0, dtype=torch.bfloat16, device=device) for _ in range(2)]
    optimizers = [tw.optim.SparseAdam(each.parameters()) for each in tables]
    keys = torch.randint(-(2**62), 2**62, (40,), device=device)
    for each, order in zip(tables, (keys, keys.flip(0)), strict=True):
        for key in order[15:25]:
            each(key[None])
    for known in (10, 20, 40, 40):
        batch, grad = keys[torch.randint(known, (200,))], torch.randn(200, WIDTH, device=device).bfloat16()
        for each, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            each(batch).backward(grad)
            tw.optim.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
    assert not torch.equal(tables[0].row_keys, tables[1].row_keys)
    assert_close(tables[0].export(), tables[1].export(), rtol=0, atol=0)
    assert optimizers[0].state[tables[0].weight] == {"step": 4}


def test_a_new_optimizer_clears_a_hash_tables_moments():
    hashed = tw.nn.HashEmbedding(WIDTH, seed=0)
    hashed(torch.tensor([7])).sum().backward()
    for _ in range(2):
        tw.optim.SparseAdam(hashed.parameters()).step()
    assert hashed.exp_avg.max().item() == pytest.approx(0.1)
    hashed.weight.grad = torch.ones_like(hashed.weight)
    with pytest.raises(RuntimeError, match="dense gradient for a hash table"):
        tw.optim.SparseAdam(hashed.parameters()).step()
