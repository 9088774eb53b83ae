import pytest
import torch

from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.runtime.launch import checked_mode, observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


@pytest.fixture(autouse=True)
def checked():
    torch.manual_seed(0)
    with checked_mode():
        yield


def ids_with_runs_of(lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return ids[torch.randperm(len(ids))]


def exact_sums(ids, values, rows):
    return torch.zeros(rows, values.shape[1], dtype=torch.float64).index_add_(0, ids, values.double())


@pytest.mark.parametrize("lengths", [[1], [8], [*range(20), 127, 128, 129, 0, 255, 256, 257, 1000, 3], [9000, 2]])
@pytest.mark.parametrize("width", [3, 130])
def test_runs_of_every_length_are_summed_once(lengths, width):
    ids = ids_with_runs_of(lengths)
    values = torch.randint(-9, 9, (len(ids), width)).float()
    assert torch.equal(sum_rows_by_id(ids, values, 40).double(), exact_sums(ids, values, 40))


def test_a_gpus_tile_gives_the_same_sums():
    ids = ids_with_runs_of([*range(200), 700])
    values = torch.randint(-9, 9, (len(ids), 3)).float()
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert torch.equal(sum_rows_by_id(ids, values, 201).double(), exact_sums(ids, values, 201))


@pytest.mark.parametrize("skipped", [2, -1])
def test_sources_scales_skipping_and_averaging(skipped):
    ids = ids_with_runs_of([3, 300, 20, 1])
    values, sources, scales = torch.randn(5, 7).t(), torch.randint(7, ids.shape), torch.randn(len(ids))
    expected = exact_sums(ids, values[sources] * scales[:, None], 4) / ids.bincount()[:, None]
    expected[2] = 0
    given = torch.where(ids == 2, skipped, ids).int()
    found = sum_rows_by_id(given, values, 4, skipped_id=skipped, sources=sources, scales=scales, average=True)
    torch.testing.assert_close(found, expected.float())


def test_sums_do_not_depend_on_the_numbering_of_ids():
    ids = ids_with_runs_of([5, 700, 3, 41, 300])
    values, renumbered = torch.randn(len(ids), 3), torch.tensor([3, 0, 4, 2, 1])
    assert torch.equal(sum_rows_by_id(renumbered[ids], values, 5)[renumbered], sum_rows_by_id(ids, values, 5))


def test_one_frequent_id_is_shared_among_programs():
    launches = {}
    with observing(lambda kernel, grid, args, keywords: launches.update({kernel.__name__: keywords})):
        sum_rows_by_id(torch.zeros(65536, dtype=torch.int64), torch.ones(65536, 3), 2)
    _, _, _, pieces, _, piece_bits = launches["sum_pieces_kernel"]["segments"]
    assert 1 << piece_bits == 256
    assert torch.equal(pieces[: 65536 // 8 : 32], torch.full((256, 3), 256.0))


@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1])
def test_an_id_out_of_range_raises(bad):
    with pytest.raises(IndexError, match="out of range"):
        sum_rows_by_id(torch.tensor([0, bad]), torch.ones(2, 3), 4)
