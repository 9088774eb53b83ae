import torch
from torch import nn

import tilewright as tw
from tests.nn.sparse.voxel_samples import random_voxels
from tilewright.nn import sparse


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = sparse.Sequential(sparse.SubmConv3d(4, 4, 3), nn.Tanh())

    def forward(self, x):
        return x + self.body(x)


class CountSites(nn.Module):
    takes_voxels = True

    def forward(self, x):
        return torch.tensor(len(x.coords))


def test_dense_layers_get_the_features(device):
    layers = [nn.Linear(3, 4), nn.LayerNorm(4), Residual(), nn.ReLU(), sparse.GlobalAvgPool(), nn.Linear(4, 2)]
    model, x = sparse.Sequential(*layers).to(device), random_voxels(3, device)
    y = layers[2](x.replace_feature(layers[1](layers[0](x.features))))
    expected = layers[5](layers[4](y.replace_feature(y.features.relu())))
    for each in (model, tw.nn.convert(model)):
        found = each(x)
        torch.testing.assert_close(found, expected)
        grads = (torch.autograd.grad(out.sum(), x.features, retain_graph=True) for out in (found, expected))
        torch.testing.assert_close(*grads)
    assert model[:2](x).sites is x.sites


def test_a_layer_can_ask_for_the_whole_tensor(device):
    x = random_voxels(3, device)
    assert sparse.Sequential(sparse.Sequential(nn.ReLU()), CountSites())(x) == len(x.coords)


def test_every_voxel_layer_asks():
    classes = [each for each in vars(sparse).values() if isinstance(each, type) and issubclass(each, nn.Module)]
    assert [each for each in classes if not getattr(each, "takes_voxels", False)] == [sparse.Linear]
