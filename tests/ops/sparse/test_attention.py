import mmap
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_compiles, assert_matches_torch
from tilewright.kernels.sparse.attention_layout import NARROW, WIDE, sweeps_of
from tilewright.ops import scaled_dot_product_attention
from tilewright.ops.sparse import Pattern, attention, attention_layouts, causal_mask, sliding_window_mask
from tilewright.ops.sparse.attention_layouts import indices_of, layout_of
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


def operands(device, dtype=torch.float32, *, batch=2, heads=(2, 2), lengths=(100, 150), widths=(8, 12)):
    shapes = (heads[0], lengths[0], widths[0]), (heads[1], lengths[1], widths[0]), (heads[1], lengths[1], widths[1])
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def structured(device, *shape):
    """Full blocks, ragged edges, and an empty row and column. Most tests use these, which share their kernels."""
    allowed = torch.rand(shape) < 0.7
    allowed[..., :64, :70] = True
    allowed[..., -1, :] = allowed[..., -1] = False
    return allowed.to(device)


def dense(q, k, v, allowed, key_padding_mask=None, attn_mask=None, **options):
    if key_padding_mask is not None:
        allowed = allowed & ~key_padding_mask[:, None, None]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        allowed = allowed & attn_mask
    elif attn_mask is not None:
        allowed = torch.where(allowed, attn_mask.to(q.dtype), -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, allowed, **options)


def assert_matches_dense(inputs, allowed, mask=None, grad=None, **options):
    ours = partial(attention, mask=Pattern.from_dense(allowed) if mask is None else mask, **options)
    assert_matches_torch(ours, partial(dense, allowed=allowed, **options), *inputs, grad=grad)


def results(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize("seed", range(24))
def test_random_patterns_match_dense_attention(device, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    lengths = choose.choice([2, 63, 65, 128, 200]), choose.choice([2, 64, 65, 190])
    allowed = torch.rand(lengths, device=device) < choose.choice([0, 0.01, 0.05, 0.5, 1])
    if seed % 3 == 0:
        allowed = allowed.tril(choose.randint(-5, 70))
    if seed % 4 == 0:
        allowed[:, : choose.choice([1, 70])] = True
    mask = choose.choice([allowed.to_sparse_csr, allowed.to_sparse, partial(Pattern.from_dense, allowed)])()
    inputs, grad = operands(device, torch.float64, lengths=lengths), torch.randn(2, 2, lengths[0], 12, device=device)
    # Where no query has two keys, some gradients are exactly 0, so the error is measured against 1.
    found = results(lambda *x: attention(*x, mask) * grad, *inputs)
    torch.testing.assert_close(found, results(lambda *x: dense(*x, allowed) * grad, *inputs), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [(torch.float32, (8, 12)), (torch.bfloat16, (80, 96)), (torch.bfloat16, (96, 80))],
    ids=str,
)
def test_dtypes_and_head_sizes(device, dtype, widths):
    assert_matches_dense(operands(device, dtype, widths=widths), structured(device, 100, 150))


def test_the_widest_heads_in_tiles_smaller_than_the_masks(device):
    with tiles_for(None if device.type == "cuda" else GPU_TARGETS["sm_89"]):
        assert_matches_dense(operands(device, torch.float16, widths=(256, 32)), structured(device, 100, 150))


@pytest.mark.parametrize("form", ["csr list", "pattern list", "heads", "samples", "both", "flat"])
def test_masks_for_each_head_or_sample_with_grouped_queries(device, form):
    leading = {"samples": (2, 1), "both": (2, 4), "flat": (2, 4)}.get(form, (4,))
    allowed = structured(device, *leading, 100, 150)
    if form.endswith("list"):
        mask = [each.to_sparse_csr() if form == "csr list" else Pattern.from_dense(each) for each in allowed]
    else:
        mask = (allowed.flatten(0, 1) if form == "flat" else allowed).to_sparse()
    inputs = operands(device, torch.float64, heads=(4, 2))
    assert_matches_dense(inputs, allowed, mask, enable_gqa=True, scale=0.7)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_padding_and_a_broadcast_attn_mask(device, kind):
    padding = (torch.rand(150, 2, device=device) < 0.3).T
    padding[1] = True
    for shape in [(150,), (100, 150), (2, 1, 1, 150), (2, 100, 150), (2, 2, 100, 150)]:
        extra = torch.rand(shape, device=device) < 0.8
        if kind == "additive":
            extra = torch.where(extra, torch.randn(shape, device=device).double(), -torch.inf)
        inputs = operands(device, torch.float64)
        assert_matches_dense(inputs, structured(device, 100, 150), key_padding_mask=padding, attn_mask=extra)


def test_scales_that_are_not_positive_and_a_bias_that_swamps_the_scores(device):
    inputs, allowed = operands(device, torch.float64), structured(device, 100, 150)
    options = {"key_padding_mask": torch.zeros(2, 150, dtype=torch.bool, device=device)}
    for scale in (0.0, -0.5):
        assert_matches_dense(inputs, allowed, scale=scale, attn_mask=structured(device, 100, 150), **options)
    lowest = inputs[0].new_full((100, 150), torch.finfo(torch.float64).min)
    out, _, _, dv = results(partial(attention, mask=allowed.to_sparse(), attn_mask=lowest, **options), *inputs)
    weights = F.normalize(allowed.double(), p=1)
    torch.testing.assert_close(out, weights @ inputs[2])
    torch.testing.assert_close(dv, weights.sum(0)[:, None].expand_as(dv))


def test_a_partial_block_and_a_row_with_no_key(device):
    q, k, v = operands(device, lengths=(65, 65))
    allowed = torch.ones(65, 65, dtype=torch.bool, device=device)
    allowed[7] = False
    out, *grads = results(partial(attention, mask=allowed.to_sparse_csr()), q * 0, k * 0, torch.ones_like(v))
    torch.testing.assert_close(out, allowed[:, :1].float().expand_as(out))
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_hidden_key_does_not_reach_other_queries(device, poison):
    q, k, v = operands(device)
    attend = partial(attention, mask=causal_mask(100, key_length=150, device=device))
    clean = results(attend, q, k, v)
    k[:, :, 90] = k[:, :, 120] = v[:, :, 120] = poison
    out, dq, dk, dv = results(attend, q, k, v)
    assert torch.equal(out[:, :, :90], clean[0][:, :, :90]) and torch.equal(dq[:, :, :90], clean[1][:, :, :90])
    assert not dk[:, :, 100:].any() and not dv[:, :, 100:].any()
    assert out[:, :, 90:].isfinite().all() if poison == 1e30 else out[:, :, 90:].isnan().any()


def test_padding_may_hold_anything(device):
    q, k, v = operands(device, torch.float64)
    padding, bias = torch.rand(2, 150, device=device) < 0.3, q.new_zeros(100, 150)
    mask = structured(device, 100, 150).to_sparse()
    attend = partial(attention, mask=mask, key_padding_mask=padding, attn_mask=bias)
    poisoned = [x.masked_fill(padding[:, None, :, None], torch.nan) for x in (k, v)]
    torch.testing.assert_close(results(attend, q, *poisoned), results(attend, q, k, v), rtol=0, atol=0)


def test_any_strides(device):
    q, k, v = operands(device, torch.float64)
    inputs = q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT, v[:1].expand_as(v)
    for grad in (q.new_ones(()).expand(2, 2, 100, 12), torch.randn(2, 2, 200, 12).to(q)[:, :, ::2]):
        assert_matches_dense(inputs, structured(device, 100, 150), grad=grad)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"heads": (0, 0)}, {"lengths": (0, 5)}, {"lengths": (5, 0)}], ids=str)
def test_empty_inputs(device, sizes):
    q, k, v = operands(device, torch.float64, **sizes)
    mask = causal_mask(q.shape[2], key_length=k.shape[2], device=device)
    found = results(partial(attention, mask=mask), q, k, v)
    assert [x.shape for x in found] == [(*q.shape[:3], v.shape[3]), q.shape, k.shape, v.shape]
    assert not any(x.any() for x in found)


def test_one_query_and_every_other_size_of_one(device):
    inputs = operands(device, torch.float64, batch=1, heads=(1, 1), lengths=(1, 1), widths=(1, 1))
    out, dq, dk, dv = results(partial(attention, mask=causal_mask(1, device=device)), *inputs)
    assert (out.item(), dq.item(), dk.item(), dv.item()) == (inputs[2].item(), 0, 0, 1)


def test_offsets_beyond_32_bits():
    rows = torch.frombuffer(mmap.mmap(-1, 2 * (2**31 + 16)), dtype=torch.bfloat16)
    k = rows.as_strided((1, 1, 3, 16), (0, 0, 2**30, 1)).copy_(torch.randn(3, 16))
    mask = causal_mask(3)
    torch.testing.assert_close(attention(k, k, k, mask), dense(k, k, k, torch.ones(3, 3, dtype=torch.bool).tril()))


def test_autocast(device):
    inputs, mask = operands(device, widths=(80, 96)), structured(device, 100, 150).to_sparse_csr()
    with torch.autocast(device.type, torch.bfloat16):
        out, dq, *_ = results(partial(attention, mask=mask), *inputs)
    assert dq.dtype == torch.float32 and torch.equal(out, attention(*(x.bfloat16() for x in inputs), mask))


def test_a_mask_is_laid_out_once_and_changes_to_it_are_seen(device, monkeypatch):
    builds, build = [], attention_layouts.build_layout
    monkeypatch.setattr(attention_layouts, "build_layout", lambda *args: builds.append(1) or build(*args))
    monkeypatch.setattr(attention_layouts, "_recent", [])
    inputs, allowed = operands(device), structured(device, 100, 150)
    mask, pattern = allowed.to_sparse_csr(), Pattern.from_dense(allowed)
    with torch.inference_mode():
        first = attention(*inputs, mask)
    for each in (mask, mask.clone(), [mask, mask], pattern, pattern, pattern.to(device)):
        assert torch.equal(results(partial(attention, mask=each), *inputs)[0], first)
    assert len(builds) == 2
    mask.col_indices().data[-1] = 149
    allowed[98, int(allowed[98].nonzero()[-1])], allowed[98, 149] = False, True
    assert_matches_dense([x.double() for x in inputs], allowed, mask)


def test_lists_that_start_alike_keep_their_own_layouts(device):
    inputs, allowed = operands(device, torch.float64), structured(device, 3, 100, 150)
    patterns = [Pattern.from_dense(each) for each in allowed]
    for chosen in ([0, 1], [0, 2], [0, 0], [0, 1]):
        assert_matches_dense(inputs, allowed[chosen], [patterns[i] for i in chosen])


def test_work_follows_the_entries_whatever_their_structure():
    band = sweeps_of(layout_of([sliding_window_mask(1024, 256, causal=True)], 1))[0]
    first, shared, stop = band.bounds[0, -1].tolist()
    assert (band.owners, shared - first, stop - first) == (WIDE, 256 - 63, 256 + 63)
    length = 100_000
    scattered = Pattern(torch.arange(length + 1), torch.randperm(length), (length, length))
    for sweep in sweeps_of(layout_of([scattered], 1)):
        assert (sweep.owners, len(sweep.visited)) == (NARROW, length)


@pytest.mark.parametrize("is_layout", [False, True])
def test_opcheck(device, is_layout):
    pattern = Pattern.from_dense(structured(device, 100, 150))
    mask = layout_of([pattern], 1) if is_layout else indices_of([pattern])
    arguments = (*(x.requires_grad_() for x in operands(device)), None, None, mask, is_layout, 1, [0, 0], None)
    torch.library.opcheck(torch.ops.tilewright.sparse_attention.default, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_patterns_compile_whole(device, backend):
    band = sliding_window_mask(100, 80, key_length=150, device=device)
    heads = [Pattern.from_dense(each) for each in structured(device, 2, 100, 150)]
    assert_compiles(lambda *x: attention(*x, band) + attention(*x, heads), *operands(device), backend=backend)


def test_compiled_code_takes_patterns_that_it_has_never_met(device):
    torch.compiler.reset()
    compiled, inputs = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager"), operands(device)
    for number in range(3):
        heads = [Pattern.from_dense(each) for each in structured(device, 2, 100, 150)]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = results(partial(compiled, mask=heads), *inputs)
        torch.testing.assert_close(found, results(partial(attention, mask=heads), *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(100, 150), (2, 1, 1, 150), (2, 2, 100, 150)], ids=str)
def test_the_gradient_of_a_learned_bias(device, shape):
    allowed = structured(device, 100, 150)
    mask = Pattern.from_dense(allowed)
    assert_matches_torch(
        lambda q, k, v, bias: attention(q, k, v, mask, attn_mask=bias),
        lambda q, k, v, bias: dense(q, k, v, allowed, attn_mask=bias),
        *operands(device),
        torch.randn(shape, device=device),
    )


def test_dropout_drops_what_dense_attention_does(device):
    inputs, allowed = operands(device), structured(device, 100, 150)
    torch.manual_seed(1)
    found = results(partial(attention, mask=Pattern.from_dense(allowed), dropout_p=0.3), *inputs)
    torch.manual_seed(1)
    expected = results(partial(scaled_dot_product_attention, attn_mask=allowed, dropout_p=0.3), *inputs)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found[0], dense(*inputs, allowed))


def test_second_derivatives_are_refused(device):
    q, k, v = operands(device)
    out = attention(q.requires_grad_(), k, v, structured(device, 100, 150).to_sparse())
    with pytest.raises(NotImplementedError, match="no derivative"):
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()


def csr(crow, col):
    return torch.sparse_csr_tensor(crow, col, torch.ones(len(col)), (3, 5), check_invariants=False)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(2, 3, 8)}, RuntimeError, "batch, heads, length, width"),
        ({"q": torch.ones(1, 4, 3, 8)}, RuntimeError, "unless enable_gqa"),
        ({"q": torch.ones(1, 3, 3, 8), "enable_gqa": True}, RuntimeError, "a multiple"),
        ({"q": torch.ones(1, 2, 3, 4)}, RuntimeError, "same batch and width"),
        ({"v": torch.ones(1, 2, 4, 8)}, RuntimeError, "k and v must have"),
        ({"v": torch.ones(1, 2, 5, 8).double()}, RuntimeError, "same dtype"),
        ({"mask": torch.ones(3, 5)}, TypeError, "to_sparse_csr"),
        ({"mask": None}, TypeError, "not NoneType"),
        ({"mask": torch.ones(5, 3).to_sparse()}, RuntimeError, r"\(3, 5\), not \(5, 3\)"),
        ({"mask": [torch.ones(3, 5).to_sparse()]}, RuntimeError, "each of 2 heads"),
        ({"mask": torch.ones(3, 3, 5).to_sparse()}, RuntimeError, "must broadcast"),
        ({"mask": csr([0, 1, 1, 1], [5])}, IndexError, "mask"),
        ({"key_padding_mask": torch.ones(1, 5)}, RuntimeError, "must be bool"),
        ({"key_padding_mask": torch.ones(1, 3).bool()}, RuntimeError, "batch, keys"),
        ({"attn_mask": torch.ones(3, 5).long()}, RuntimeError, "must be bool, float32"),
        ({"attn_mask": torch.ones(5, 3)}, RuntimeError, "does not broadcast"),
        ({"dropout_p": 1.5}, RuntimeError, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = dict(zip("qkv", operands("cpu", batch=1, lengths=(3, 5)), strict=True), mask=csr([0, 1, 1, 1], [4]))
    with pytest.raises(error, match=message):
        attention(**arguments | changes)


def test_every_form_of_mask_works_in_inference_mode(device):
    inputs, allowed = operands(device), structured(device, 100, 150)
    pattern = Pattern.from_dense(allowed)
    masks = allowed.to_sparse(), allowed.to_sparse_csr(), (pattern, torch.ones(pattern.nnz, device=device))
    with torch.inference_mode():
        found = [attention(*inputs, mask) for mask in masks]
    assert all(torch.equal(each, attention(*inputs, pattern)) for each in found)
