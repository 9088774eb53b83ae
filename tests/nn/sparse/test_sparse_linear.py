import copy
import pickle

import pytest
import torch

import tilewright as tw
from tilewright.nn.sparse import Linear


def weight_of(layer):
    return layer.pattern.to_sparse(layer.values.detach(), torch.sparse_coo).to_dense()


def assert_same_layer(found, expected):
    """The input's gradient shows whether the transpose is up to date."""
    x = torch.randn(18, expected.in_features, device=expected.values.device, requires_grad=True)
    results = [(out := layer(x), torch.autograd.grad(out.square().sum(), x)[0]) for layer in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_trains_as_a_masked_dense_layer(device, optimizer):
    dense = torch.nn.Linear(12, 9, device=device)
    sparse = Linear.from_dense(dense, density=0.25)
    mask = dense.weight.abs() >= dense.weight.abs().flatten().topk(27).values[-1]
    dense.weight.data *= mask
    dense.weight.register_hook(lambda grad: grad * mask)
    ours = getattr(tw.optim, optimizer)(sparse.parameters(), lr=0.01)
    theirs = getattr(torch.optim, optimizer)(dense.parameters(), lr=0.01)
    for _ in range(3):
        x = torch.randn(3, 6, 12, device=device, requires_grad=True)
        results = []
        for layer, each in ((sparse, ours), (dense, theirs)):
            each.zero_grad()
            x.grad, out = None, layer(x)
            out.square().sum().backward()
            each.step()
            results.append((out, out.stride(), x.grad))
        torch.testing.assert_close(*results)
    torch.testing.assert_close((weight_of(sparse), sparse.bias), (dense.weight, dense.bias))


def test_constructors(device):
    weight = torch.randn(9, 12, device=device).relu()
    for form in (weight.to_sparse(), weight.to_sparse_csr()):
        layer = Linear.from_sparse(form)
        assert torch.equal(weight_of(layer), weight) and layer.bias is None
    dense = torch.nn.Linear(12, 9, bias=False, device=device).requires_grad_(False)
    dense.weight.copy_(weight)
    layer = Linear.from_dense(dense)
    assert layer.pattern.nnz == weight.count_nonzero() and not layer.values.requires_grad
    x = torch.randn(18, 12, device=device)
    torch.testing.assert_close(layer(x), dense(x))
    assert layer(x[:0]).shape == (0, 9)
    assert [Linear(10, 10, density=density).pattern.nnz for density in (0, 0.2, 0.5, 1)] == [0, 20, 50, 100]
    assert Linear(10**6, 10**6, density=1e-10).pattern.nnz == 100


def test_state_dicts_and_copies_carry_the_pattern(device):
    layer = Linear(12, 9, device=device, density=0.3)
    assert list(layer.state_dict()) == ["values", "bias", "crow_indices", "col_indices"]
    other, blank = Linear(12, 9, device=device, density=0.3), Linear(12, 9, device="meta", density=0.3)
    with torch.inference_mode():
        other.load_state_dict(layer.state_dict())
    blank.load_state_dict(layer.state_dict(), assign=True)
    for each in (other, blank, copy.deepcopy(layer).double().float(), pickle.loads(pickle.dumps(layer))):
        assert_same_layer(each, layer)
    with pytest.raises(RuntimeError, match="has 32 entries, and the layer has 54"):
        Linear(12, 9, density=0.5).load_state_dict(layer.state_dict())
    with pytest.raises(IndexError, match="only 12 columns"):
        other.load_state_dict(layer.state_dict() | {"col_indices": layer.col_indices + 12})


def test_initialised_after_the_meta_device(device):
    pattern = tw.ops.sparse.Pattern.from_dense(torch.eye(5))
    with torch.device("meta"):
        layer, drawn = Linear(5, 5, pattern=pattern), Linear(5, 5, density=0.2)
    for each in (layer, drawn):
        each.to_empty(device=device).reset_parameters()
    assert torch.equal(weight_of(layer), layer.values.diag())
    assert weight_of(drawn).count_nonzero() == 5


@pytest.mark.parametrize("on_meta", [False, True])
def test_flex_checkpoint(device, tmp_path, on_meta):
    layer = Linear(12, 9, device=device, density=0.3)
    other = Linear(12, 9, device="meta" if on_meta else device, density=0.3)
    checkpoint = tw.checkpoint.FlexCheckpoint(tmp_path / "saved")
    checkpoint.save(torch.nn.Sequential(layer))
    checkpoint.load(torch.nn.Sequential(other), device=device if on_meta else None)
    assert_same_layer(other, layer)


def test_autocast(device):
    layer, x = Linear(12, 9, device=device, density=0.3), torch.randn(18, 12, device=device)
    out = tw.nn.MixedPrecision(layer)(x)
    out.sum().backward()
    assert (out.dtype, layer.values.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(layer.values.grad, x.bfloat16().float().sum(0)[layer.col_indices])


def test_compiled_layer_follows_a_loaded_pattern(device):
    torch.compiler.reset()
    layer, other = (Linear(12, 9, device=device, density=0.3) for _ in range(2))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_layer(compiled, layer)
    layer.load_state_dict(other.state_dict())
    assert_same_layer(compiled, other)


def test_bad_arguments():
    pattern = tw.ops.sparse.Pattern.from_dense(torch.ones(2, 3))
    for error, message, call in [
        (ValueError, "either pattern= or density=", lambda: Linear(3, 2)),
        (ValueError, "either pattern= or density=", lambda: Linear(3, 2, pattern=pattern, density=1)),
        (ValueError, "between 0 and 1", lambda: Linear(3, 2, density=2)),
        (ValueError, "pattern must be", lambda: Linear(2, 3, pattern=pattern)),
        (ValueError, "fused activation", lambda: Linear.from_dense(tw.nn.Linear(3, 2, activation="relu"))),
        (RuntimeError, "must end in 3 features", lambda: Linear(3, 2, pattern=pattern)(torch.ones(2))),
    ]:
        with pytest.raises(error, match=message):
            call()
