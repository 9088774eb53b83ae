"""Train a sparse U-Net to label each point of a scan as ground or ball."""

import argparse

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.nn import sparse

POINTS = 1500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()


def scan() -> torch.Tensor:
    """The ground's points come first, and then those of a ball that rests on it."""
    ground = (torch.rand(POINTS, 3) - 0.5) * torch.tensor([4.0, 4.0, 0.05])
    centre = torch.cat([2 * torch.rand(2) - 1, torch.tensor([0.6])])
    return torch.cat([ground, centre + 0.6 * F.normalize(torch.randn(POINTS, 3))])


def normed(convolution: torch.nn.Module, channels: int) -> torch.nn.Module:
    return sparse.Sequential(convolution, sparse.BatchNorm(channels, activation="relu"))


class UNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = normed(sparse.SubmConv3d(3, 16, 3, bias=False), 16)
        self.down = normed(sparse.Conv3d(16, 32, 2, stride=2, bias=False), 32)
        self.middle = normed(sparse.SubmConv3d(32, 32, 3, bias=False), 32)
        self.up = normed(sparse.InverseConv3d(32, 16, 2, bias=False), 16)
        self.head = sparse.Sequential(sparse.SubmConv3d(32, 16, 3, activation="relu"), tw.nn.Linear(16, 2))

    def forward(self, voxels: sparse.VoxelTensor) -> torch.Tensor:
        fine = self.stem(voxels)
        return self.head(fine.cat(self.up(self.middle(self.down(fine))))).features


torch.manual_seed(0)
model = UNet()
optimizer = tw.optim.AdamW(model.parameters(), lr=1e-2)
labels = torch.tensor([0, 1, 0, 1]).repeat_interleave(POINTS)

losses = []
for _ in range(options.steps):
    voxels, point_to_voxel = sparse.voxelize([scan(), scan()], voxel_size=0.1)
    loss = F.cross_entropy(model(voxels)[point_to_voxel], labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
