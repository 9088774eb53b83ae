"""`tilewright train`: a command for each recipe."""

from __future__ import annotations

import typer

from tilewright.cli.train_command import Alternative, add_recipe
from tilewright.cli.train_output import Wording
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.pointcloud.settings import PointCloudSettings
from tilewright.recipes.recsys.click_log.recognition import asks_for_click_log
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings
from tilewright.recipes.recsys.settings import RecsysSettings
from tilewright.recipes.transformer.settings import TransformerSettings

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train a model on Tilewright's kernels.")

add_recipe(
    app,
    MnistSettings,
    "Train a small CNN on handwritten digits. Reports its test accuracy and speed.",
    Wording(samples="images", metrics={"accuracy": ("Test accuracy", ".2%")}, data_metavar="PATH"),
    data="A folder of MNIST's IDX or CSV files, or one CSV file. Left out: the 5,000 shipped digits.",
    momentum="SGD's momentum.",
    memory_format="Layout of the feature maps, on either engine.",
    label_column="Where a row of a CSV file has its label. Left out: where the header or the values show it.",
)

add_recipe(
    app,
    RecsysSettings,
    "Train a recommender on ratings or on a click log. Reports its test AUC and speed.",
    Wording(
        samples="interactions",
        metrics={"auc": ("Test AUC", ".4f"), "log_loss": ("Test log loss", ".4f")},
        data_metavar="FILE",
    ),
    Alternative(ClickLogSettings, "a click log", "--label", asks_for_click_log),
    data="A text file of user, item, and rating or click; or a click log of many columns, such as Criteo's or Avazu's. "
    "Left out: generated clicks.",
    seed="Fixes the test set, the first weights and the order of batches.",
    dim="Factors for each user and item, or for each id of a click log.",
    threshold="The least rating that counts as positive. Left out: 4, or 1 if all are 0 or 1.",
    columns="The columns to read, by name or by number from 1. Left out: found by the header, or the first three.",
    decimal="The numbers' decimal mark; the other then sets thousands apart. Needed where 1,234 is ambiguous.",
    label="Click log: the column of 0 and 1, by name or by number from 1. Left out: found from the file.",
    dense="Click log: all columns of amounts, as in price,age or I1-I13 or 2-14. Left out: found from the file.",
    categorical="Click log: all columns of ids, each of which gets a table. Left out: found from the file.",
    ignore="Click log: columns to leave out.",
    shuffle_buffer="Click log: the rows that are held in memory and shuffled together.",
    bottom_mlp="Click log: the hidden layers over the dense columns.",
    top_mlp="Click log: the hidden layers over the interactions.",
    optimizer="Click log: the tables' optimizer. The layers are trained by Adam, at --lr.",
    table_lr="Click log: the tables' first learning rate.",
    l1="Click log: the L1 penalty of --optimizer ftrl, which makes elements of rows exactly zero.",
)

add_recipe(
    app,
    TransformerSettings,
    "Train a byte-level language model with sparse attention. Reports its bits per byte and speed.",
    Wording(samples="sequences", metrics={"bits_per_byte": ("Test bits/byte", ".3f")}, data_metavar="FILE"),
    data="Any file, read as bytes. Left out: generated stories.",
    engine="torch makes the same run on stock PyTorch, with a dense mask.",
    context="Bytes in a sequence.",
    window="The latest bytes that each one sees, itself included.",
    global_tokens="The first bytes of a sequence, which all later ones see.",
    dim="The width of the model.",
    layers="Transformer blocks.",
    heads="Attention heads in a block.",
)

add_recipe(
    app,
    PointCloudSettings,
    "Train a sparse ResNet to classify point clouds. Reports its test accuracy and speed.",
    Wording(samples="clouds", metrics={"accuracy": ("Test accuracy", ".2%")}),
    data="A folder with a subfolder of .npy, .bin, .off or .ply files for each class. Left out: the shipped digits.",
    resolution="Voxels along the longest side of each cloud.",
    bin_columns="The float32 values for each point of a .bin file. Left out: 4, as in KITTI, if the files show it.",
)
