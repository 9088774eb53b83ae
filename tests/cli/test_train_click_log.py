import json

import pytest

from tests.recipes.recsys.click_log.logs import criteo_rows, joined, shop_log


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.csv").write_text(shop_log(200))
    return tmp_path / "shop.csv"


def test_the_command_recognises_criteo_and_takes_its_defaults(tilewright, tmp_path):
    (tmp_path / "train.txt").write_text(joined(criteo_rows(800), "\t"))
    options = "--batch-size 40 --dim 8 --bottom-mlp 8 --top-mlp 16 --table-lr 0.1 --lr 0.02".split()
    command = ("train", "recsys", "--data", tmp_path / "train.txt", *options)
    status, out, err = tilewright(*command)
    result = json.loads(tilewright(*command, "--json").out)
    assert status == 0 and "13 dense = columns 2-14" in err.splitlines()[0]
    assert f"Test AUC       {result['auc']:.4f}" in out and f"Test log loss  {result['log_loss']:.4f}" in out
    assert result["auc"] > 0.8 and result["settings"]["epochs"] == 1


def test_names_from_the_file_stay_text(tilewright, shop):
    shop.write_text(shop.read_text().replace("colour,", "[red]\x1b[2J,", 1))
    status, out, err = tilewright("train", "recsys", "--data", shop, "--engine", "torch", "--ignore", "visitor")
    assert status == 0 and "\x1b" not in out + err and r"'[red]\x1b[2J'" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--threshold 3", "--threshold is not for a click log"),
        ("--columns 1,2,3 --optimizer ftrl", "--optimizer is for a click log; to read --data as one, give --label"),
        ("--l1 0.1", "--l1 must be 0 without --optimizer ftrl"),
        ("--top-mlp 8,0", "--top-mlp must be the widths of layers"),
        ("--shuffle-buffer 0", "--shuffle-buffer must be at least 1"),
    ],
)
def test_a_wrong_option_is_a_usage_error(tilewright, shop, options, message):
    status, out, err = tilewright("train", "recsys", "--data", shop, *options.split())
    assert (status, out) == (2, "") and message in err
