import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tests.optim.sparse_support import WIDTH, random_gradient, sparse, table
from tilewright.optim import clip_grad_norm_


def with_gradient(grad):
    param = torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    param.grad = grad
    return param


def assert_clips_like_torch(params, *arguments):
    """Torch works in float64 here, since its float32 norms are less exact than ours."""
    graded = [each for each in params if each.grad is not None and each.numel()]
    wide = [each.grad.to(torch.promote_types(each.dtype, torch.float64), copy=True) for each in graded]
    others = [with_gradient(grad.to_dense().resolve_conj().contiguous()) for grad in wide]
    norm = clip_grad_norm_(iter(params), *arguments)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(others, *arguments).to(norm.dtype))
    for other, param in zip(others, graded, strict=True):
        assert_close(param.grad.to_dense(), other.grad.to(param.dtype))


@pytest.mark.parametrize("order", [2, 1, "inf", 3.5])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_sparse_and_dense_gradients_clip_as_their_dense_forms(device, order, max_norm):
    rows = table(device=device)
    grads = [random_gradient(rows, 400), random_gradient(rows, 0), torch.randn(70001, device=device)]
    grads += [torch.randn(shape, device=device) for shape in [(), (0, 3), *[(3, 4)] * 20]]
    assert_clips_like_torch([*map(with_gradient, grads), rows], max_norm, order)


def test_any_strides_float64_and_complex():
    grads = [torch.randn(6, 8)[:, ::2], torch.randn(3, 4).t(), torch.randn(4).expand(3, 4), torch.randn(5).double()]
    grads += [torch.randn(4, dtype=torch.complex64).conj(), sparse([1, 1], torch.ones(()).expand(2, 3), (4, 3))]
    assert_clips_like_torch([with_gradient(grad) for grad in grads], 1.0)


def test_repeated_ids_are_summed_in_float32_first():
    rows = torch.zeros(4, WIDTH, dtype=torch.float16)
    rows[:, 0] = torch.tensor([40000, 40000, 9, -9])
    param = with_gradient(sparse([3, 3, 1, 1], rows, (5, WIDTH)))
    assert_close(clip_grad_norm_(param, 2.0), torch.tensor(80000.0))
    assert param.grad._values()[:2, 0].tolist() == [1, 1]


def test_rows_that_two_tables_share_are_scaled_once():
    tables, ids = [torch.nn.Embedding(4, WIDTH, sparse=True) for _ in range(2)], torch.arange(4)
    incoming = torch.ones(4, WIDTH)
    (tables[0](ids) + tables[1](ids)).backward(incoming)
    params = [each.weight for each in tables]
    clip_grad_norm_(params, 1.0)
    assert clip_grad_norm_(params, 1.0).item() == pytest.approx(1.0)
    assert incoming.eq(1).all()


@pytest.mark.parametrize("order", [2, "inf"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_norm_that_is_not_finite(order, value, is_sparse):
    grad = torch.ones(3, WIDTH)
    grad[1, 2] = value
    params = [with_gradient(grad.to_sparse(1) if is_sparse else grad), with_gradient(torch.ones(3))]
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, order, error_if_nonfinite=True)
    assert params[1].grad.eq(1).all()
    assert_close(clip_grad_norm_(params, 1.0, order), torch.tensor(value), equal_nan=True)
    assert_close(params[1].grad, torch.ones(3) / value, equal_nan=True)


def test_nothing_to_clip():
    assert clip_grad_norm_([], 1.0) == clip_grad_norm_(table(), 1.0) == 0
    assert clip_grad_norm_(with_gradient(random_gradient(table(), 0)), 1.0) == 0
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_(torch.nn.ReLU().parameters(), 1.0)


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="norm_type must be above 0"):
        tw.optim.clip_grad_norm_(table(), 1.0, 0)
    with pytest.raises(NotImplementedError, match="complex64"):
        clip_grad_norm_(with_gradient(torch.ones(2, dtype=torch.complex64)), 1.0, 1)
