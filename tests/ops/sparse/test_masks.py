import random

import pytest
import torch

from tilewright.ops.sparse import Pattern, causal_mask, global_token_mask, sliding_window_mask


def assert_holds(mask, expected):
    reference = Pattern.from_dense(expected)
    assert mask.shape == reference.shape
    assert torch.equal(mask.crow_indices, reference.crow_indices)
    assert torch.equal(mask.col_indices, reference.col_indices)


@pytest.mark.parametrize("seed", range(20))
def test_builders_and_their_combinations_follow_their_formulas(device, seed):
    choose = random.Random(seed)
    queries, keys = choose.choice([0, 1, 9, 70]), choose.choice([0, 1, 9, 70])
    offset, window, causal = choose.randint(-3, 12), choose.choice([1, 4, 2**70]), choose.random() < 0.5
    tokens = choose.sample(range(keys), min(keys, choose.randrange(4)))
    options = {"key_length": keys, "offset": offset, "device": device}
    i, j = torch.arange(queries, device=device)[:, None] + offset, torch.arange(keys, device=device)
    order = (j <= i) | (not causal)
    near = ((i - j).abs() < min(window, 1000)) & order
    far = (torch.isin(i, j[tokens]) | torch.isin(j, j[tokens])) & order

    past = causal_mask(queries, **options)
    band = sliding_window_mask(queries, window, causal=causal, **options)
    cross = global_token_mask(queries, tokens * 2, causal=causal, **options)
    assert_holds(past, j <= i)
    assert_holds(band, near)
    assert_holds(cross, far)
    assert_holds((band | cross) & past, (near | far) & (j <= i))
    assert_holds(Pattern.from_dense(far) | band & far.to_sparse(), far)


def test_a_number_of_global_tokens_means_the_first_ones(device):
    first = torch.arange(6, device=device) < 2
    assert_holds(global_token_mask(6, 2).to(device), first | first[:, None])


def test_a_long_mask_is_never_dense():
    length = 100_000
    mask = sliding_window_mask(length, 2, causal=True) | global_token_mask(length, 1, causal=True)
    assert mask.nnz == 3 * length - 3


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: causal_mask(-1), ValueError, "length must be at least 0"),
        (lambda: causal_mask(4.0), TypeError, "length must be an int"),
        (lambda: sliding_window_mask(4, 0), ValueError, "window must be at least 1"),
        (lambda: global_token_mask(4, 5), ValueError, "5 global tokens do not fit"),
        (lambda: global_token_mask(4, [4]), IndexError, "position 4 is outside"),
        (lambda: global_token_mask(4, [True, False]), TypeError, "integer positions"),
        (lambda: causal_mask(4) | causal_mask(5), RuntimeError, "one shape"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
