import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.nn.sparse.voxel_samples import random_voxels
from tilewright.nn import sparse

LAYERS = {
    "relu": (sparse.ReLU(), F.relu),
    "relu6": (sparse.ReLU6(), F.relu6),
    "leaky_relu": (sparse.LeakyReLU(0.2), lambda x: F.leaky_relu(x, 0.2)),
    "softmax": (sparse.Softmax(), lambda x: x.softmax(-1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_voxels_keep_their_sites_and_dense_tensors_pass(name, device):
    (layer, function), x = LAYERS[name], random_voxels(16, device)
    features = x.features * 5
    y, expected, grad = layer(x.replace_feature(features)), function(features), torch.randn_like(features)
    assert torch.equal(y.coords, x.coords)
    assert_close([y.features, layer(features)], [expected, expected])
    assert_close(*(torch.autograd.grad(each, features, grad) for each in (y.features, expected)))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sparse_matrix_keeps_its_layout_and_pattern(name, layout, device):
    layer, function = LAYERS[name]
    stored = torch.rand(9, 12, device=device) < 0.4
    x = torch.randn(9, 12, device=device) * 5 * stored
    y = layer(x.to_sparse(layout=layout))
    assert y.layout == layout and y._nnz() == stored.sum()
    assert_close(y.to_dense(), function(x.masked_fill(~stored, -torch.inf)).where(stored, 0))


def test_softmax_of_voxels_is_only_over_channels(device):
    with pytest.raises(ValueError, match="over its channels"):
        sparse.Softmax(0)(random_voxels(2, device))
