"""Train one of timm's models to tell horizontal stripes from vertical ones, and see what Tilewright ran. Needs timm."""

import argparse

import timm
import torch
import torch.nn.functional as F

import tilewright as tw

SIZE = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet18", help="a convolutional model that timm knows")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()


def batch(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(count) % 2
    stripes = torch.randn(count, 3, SIZE, 1).expand(-1, -1, -1, SIZE)
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, stripes, stripes.mT) + torch.randn(count, 3, SIZE, SIZE)
    return images.contiguous(memory_format=torch.channels_last), labels


torch.manual_seed(0)
enabled = tw.enable()
model = tw.nn.convert(timm.create_model(options.model, num_classes=2)).to(memory_format=torch.channels_last)
optimizer = tw.optim.AdamW(model.parameters(), lr=1e-3)

losses = []
for _ in range(options.steps):
    images, labels = batch(8)
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(tw.nn.coverage(model), enabled.report(), sep="\n\n")
print(f"loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
