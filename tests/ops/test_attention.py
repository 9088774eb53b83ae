import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.cases.dropout_masks import first_seed
from tilewright.cases.plain_attention import plain_attention
from tilewright.kernels.dense.attention.plans import attention_tile
from tilewright.kernels.shared.attention.plans import attention_method
from tilewright.ops import scaled_dot_product_attention as attention
from tilewright.runtime.launch import observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


def operands(device, dtype=torch.float32, *, batch=2, heads=(2, 2), lengths=(100, 150), widths=(8, 12)):
    shapes = (heads[0], lengths[0], widths[0]), (heads[1], lengths[1], widths[0]), (heads[1], lengths[1], widths[1])
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def check(*inputs, twin=F.scaled_dot_product_attention, **options):
    assert_matches_torch(partial(attention, **options), partial(twin, **options), *inputs)


def results(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out).cumsum(-1).sin())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_dtypes(device, dtype, is_causal):
    check(*operands(device, dtype, lengths=(300, 333), widths=(12, 12), batch=1), is_causal=is_causal)


@pytest.mark.parametrize("width", [1, 80, 256])
def test_head_sizes(device, width):
    check(*operands(device, batch=1, lengths=(40, 70), widths=(width, width)), is_causal=True)


@pytest.mark.parametrize("seed", range(16))
def test_random_bands(device, seed):
    choose = random.Random(seed).choice
    lengths = choose([33, 64, 65, 200, 330]), choose([1, 63, 64, 257, 600])
    options = {"is_causal": seed % 2 == 0, "window": choose([1, 7, 64, 100, 400])}
    inputs = operands(device, torch.float64, batch=1, lengths=lengths)
    # With one key in view, the exact gradients are 0 and set no scale.
    found, expected = (results(partial(each, **options), *inputs) for each in (attention, plain_attention))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_random_masks(device, seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    queries, keys = choose([33, 65, 200]), choose([5, 64, 300])
    allowed = torch.rand(choose([1, 2]), choose([1, 2]), choose([1, queries]), keys, device=device) < choose(
        [0.02, 0.9, 1]
    )
    allowed[..., : choose([0, 70])] = choose([False, True])
    inputs = operands(device, torch.float64, lengths=(queries, keys))
    check(
        *inputs,
        allowed if seed % 2 else torch.zeros_like(allowed, dtype=torch.float64).masked_fill(~allowed, -torch.inf),
    )


@pytest.mark.parametrize("shape", [(100, 150), (2, 1, 1, 150), (1, 4, 100, 150), (2, 4, 100, 150), (100, 1)], ids=str)
@pytest.mark.parametrize("in_one_pass", [True, False])
def test_a_learned_bias(device, shape, in_one_pass):
    inputs = *operands(device, torch.float64, heads=(4, 2)), torch.randn(shape, dtype=torch.float64, device=device)
    with attention_method.pinned(in_one_pass=in_one_pass):
        found = results(partial(attention, enable_gqa=True), *inputs)
    torch.testing.assert_close(found, results(plain_attention, *inputs), rtol=0, atol=1e-11)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_grouped_keys_sum_their_heads_gradients(device, set_threads, threads):
    set_threads(threads)
    check(*operands(device, batch=1, heads=(9, 3)), enable_gqa=True, is_causal=True)


def test_causal_attention_starts_in_the_top_left_corner(device):
    q, k, v = operands(device, lengths=(2, 5))
    torch.testing.assert_close(attention(q, k, v, is_causal=True)[:, :, 0], v[:, :, 0])


def test_hidden_rows_and_hidden_leading_tiles(device):
    q, k, v = operands(device, lengths=(100, 300))
    allowed = torch.zeros(100, 300, dtype=torch.bool, device=device)
    allowed[50:, -1] = True
    out, *grads = results(partial(attention, attn_mask=allowed), q, k, v)
    assert not out[:, :, :50].any() and all(grad.isfinite().all() for grad in grads)
    assert torch.equal(out[:, :, 50:], v[:, :, -1:].expand(-1, -1, 50, -1))


def test_a_finite_minus_infinity_is_no_mask(device):
    inputs, bias = operands(device), torch.zeros(100, 150, device=device)
    bias[3] = bias[4:, 80:] = torch.finfo(bias.dtype).min
    found = results(partial(attention, attn_mask=bias), *inputs)
    torch.testing.assert_close(found[0], F.scaled_dot_product_attention(*inputs, bias))
    torch.testing.assert_close(found, results(partial(plain_attention, attn_mask=bias), *inputs))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": 10}, {}], ids=["causal", "window", "mask"])
def test_hidden_tiles_are_never_read(device, options):
    q, k, v = operands(device, lengths=(100, 400))
    options = options or {"attn_mask": torch.arange(400, device=device) < 100}
    expected = results(partial(attention, **options), q, k, v)
    k[:, :, 256:] = v[:, :, 256:] = torch.nan
    torch.testing.assert_close(results(partial(attention, **options), q, k, v), expected, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0.0, -0.5, 30.0])
def test_scales(device, scale):
    check(*operands(device, torch.float64), scale=scale)


def test_a_cap_comes_before_the_bias(device):
    bias = 3 * torch.randn(100, 150, device=device)
    check(*(3 * x for x in operands(device)), bias, twin=plain_attention, softcap=2.0)


@pytest.mark.parametrize("heads", [(1, 1), (6, 2), (20, 1)], ids=str)
@pytest.mark.parametrize("splits", [1, 3])
def test_decoding(device, heads, splits):
    inputs = operands(device, heads=heads, lengths=(1, 700))
    allowed = torch.arange(700, device=device) >= torch.tensor([0, 600], device=device).view(2, 1, 1, 1)
    with attention_method.pinned(splits=splits):
        check(*inputs, enable_gqa=True)
        check(*inputs, allowed, enable_gqa=True)


def test_few_queries_share_out_their_keys(set_threads):
    set_threads(4)
    grids = []
    with observing(lambda kernel, grid, *_: grids.append(grid[0])):
        attention(*operands("cpu", batch=1, heads=(1, 1), lengths=(1, 2000)))
    assert grids == [4, 1]


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 3)],
        [(2, 3, 2, 5, 8), (3, 1, 7, 8), (1, 7, 3)],
        [(0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)],
        [(1, 2, 0, 8), (1, 2, 7, 8), (1, 2, 7, 8)],
        [(1, 2, 5, 8), (1, 2, 0, 8), (1, 2, 0, 3)],
    ],
    ids=str,
)
def test_ranks_broadcasts_and_empty_operands(device, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
    expected = results(lambda q, k, v: (q @ k.mT * 8**-0.5).softmax(-1) @ v, *inputs)
    torch.testing.assert_close(results(attention, *inputs), expected)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("kind", ["causal", "biased", "biased and whole"])
def test_a_gpus_tiles(device, target, kind):
    lengths = (208, 176) if "whole" in kind else (200, 170)
    inputs = operands(device, torch.bfloat16, batch=1, heads=(4, 2), lengths=lengths, widths=(64, 64))
    bias = [torch.randn(lengths).to(inputs[0])] if "biased" in kind else []
    with tiles_for(GPU_TARGETS[target]), attention_tile.pinned(described=target == "sm_90"):
        assert_matches_torch(
            partial(attention, is_causal=not bias, enable_gqa=True),
            partial(plain_attention, is_causal=not bias),
            *inputs,
            *bias,
        )


@pytest.mark.parametrize("in_one_pass", [True, False])
def test_dropout_is_the_same_mask_in_both_passes(device, in_one_pass):
    inputs = operands(device, torch.float64, heads=(4, 2))
    expected = results(partial(plain_attention, seed=first_seed(inputs[0]), dropout_p=0.3, is_causal=True), *inputs)
    torch.manual_seed(0)
    with attention_method.pinned(in_one_pass=in_one_pass):
        found = results(partial(attention, dropout_p=0.3, is_causal=True, enable_gqa=True), *inputs)
    torch.testing.assert_close(found, expected)


def test_dropout_differs_between_heads_samples_and_calls(device):
    q, v = torch.zeros(2, 2, 64, 8, device=device), torch.eye(64, device=device).expand(2, 2, 64, 64)
    kept = torch.stack([attention(q, q, v, dropout_p=0.5) != 0 for _ in range(2)]).view(8, -1).float()
    assert (kept.mean(1) - 0.5).abs().max() < 0.04
    assert (kept.corrcoef() - torch.eye(8, device=device)).abs().max() < 0.07
    assert not attention(q, q, v, dropout_p=1.0).any()


def test_dropout_under_checkpointing(device):
    inputs, dropped = operands(device), partial(attention, dropout_p=0.5)
    torch.manual_seed(1)
    expected = results(dropped, *inputs)
    torch.manual_seed(1)
    found = results(partial(checkpoint, dropped, use_reentrant=False), *inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_backward_keeps_nothing_as_large_as_the_scores(device):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        attention(*(x.requires_grad_() for x in operands(device)), dropout_p=0.1)
    assert 0 < max(sizes) <= 2 * 2 * 150 * 12


def test_autocast(device):
    inputs = [x.requires_grad_() for x in (*operands(device), torch.randn(100, 150, device=device))]
    with torch.autocast(device.type, torch.bfloat16):
        out = attention(*inputs)
    assert torch.equal(out, attention(*(x.bfloat16() for x in inputs[:3]), inputs[3]))
    (grad,) = torch.autograd.grad(out.sum(), inputs[3])
    assert not torch.equal(grad, grad.bfloat16().float())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles(device, backend):
    def layer(q, k, v, bias):
        return attention(q, k, v, bias, window=40).transpose(1, 2).flatten(2) * 2

    assert_compiles(layer, *operands(device), torch.randn(100, 150, device=device), backend=backend)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": torch.ones(1, 4, 3, 8)}, RuntimeError, "unless enable_gqa"),
        ({"query": torch.ones(1, 3, 3, 8), "enable_gqa": True}, RuntimeError, "must divide"),
        ({"query": torch.ones(1, 2, 3, 4)}, RuntimeError, "same width"),
        ({"value": torch.ones(1, 2, 5, 8).double()}, RuntimeError, "same dtype"),
        ({"attn_mask": torch.ones(3, 5), "is_causal": True}, RuntimeError, "is_causal"),
        ({"attn_mask": torch.ones(3, 5).long()}, RuntimeError, "must be bool, float32"),
        ({"attn_mask": torch.ones(5, 3)}, RuntimeError, "does not broadcast"),
        ({"dropout_p": -0.1}, RuntimeError, "between 0 and 1"),
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": (3, 0)}, TypeError, "must be an int"),
        ({"softcap": 0}, ValueError, "positive"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = dict(zip(("query", "key", "value"), operands("cpu", batch=1, lengths=(3, 5)), strict=True))
    with pytest.raises(error, match=message):
        attention(**arguments | changes)
