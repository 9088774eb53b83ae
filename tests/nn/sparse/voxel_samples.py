import torch

from tilewright.nn.sparse import VoxelTensor


def random_voxels(channels, device, shape=(6, 7, 5), batch=2, density=0.3):
    coords = (torch.rand(batch, *shape) < density).nonzero().int()
    coords = coords[torch.randperm(len(coords))].to(device)
    return VoxelTensor(torch.randn(len(coords), channels, device=device, requires_grad=True), coords, shape, batch)


def occupancy(voxels):
    """Dense, with one channel."""
    return voxels.replace_feature(voxels.features.new_ones(len(voxels.coords), 1)).dense().double()
