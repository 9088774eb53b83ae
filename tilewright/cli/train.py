"""`tilewright train`: a command for each recipe."""

from __future__ import annotations

import typer

from tilewright.cli.train_command import add_recipe
from tilewright.cli.train_output import Wording
from tilewright.recipes.mnist.settings import MnistSettings

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train a model on Tilewright's kernels.")

add_recipe(
    app,
    MnistSettings,
    "Train a small CNN on handwritten digits, then report its test accuracy and speed.",
    Wording(samples="images", metrics={"accuracy": ("Test accuracy", ".2%")}),
    data="An MNIST-format folder. Left out: the 5,000 shipped digits.",
    lr="The first learning rate. It falls in a line to zero.",
    momentum="SGD's momentum.",
    memory_format="Layout of the feature maps, on either engine.",
)
