"""Whether `tilewright train recsys` was given a click log or a file of ratings. Free of torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.click_log.preview import Preview
from tilewright.recipes.recsys.click_log.settings import COLUMN_OPTIONS
from tilewright.recipes.recsys.columns import MOST_USUAL_COLUMNS, find_columns, names_every_role
from tilewright.recipes.recsys.values import value_of
from tilewright.recipes.table import Table, open_table


def asks_for_click_log(options: Mapping[str, Any]) -> bool:
    """`options` are those that were given. One that names columns settles it, and otherwise the file does."""
    if COLUMN_OPTIONS & options.keys():
        return True
    if "columns" in options or "data" not in options:
        return False
    path = Path(os.path.expanduser(options["data"]))
    # A look at a pipe would use up its first rows.
    if path.exists() and not path.is_file():
        return False
    with open_table(path) as table:
        return table.width > MOST_USUAL_COLUMNS and _is_click_log(table)


def _is_click_log(table: Table) -> bool:
    try:
        preview = Preview(table)
    except DataError:
        return False
    if preview.is_criteo or preview.is_avazu:
        return True
    if preview.names and names_every_role(preview.names):
        return False
    labels = [column for column in preview.named_as_labels() if preview.holds_labels(column)]
    # The first users of a sorted file of ratings may be 0 and 1 too.
    first = [value_of(each) or 0 for each in preview.values(0)]
    if preview.holds_labels(0) and first != sorted(first):
        labels.append(0)
    return bool(labels) and not _reads_as_ratings(table, labels)


def _reads_as_ratings(table: Table, labels: list[int]) -> bool:
    """So it does if a comment names its columns, or if the label stands where a rating would."""
    try:
        columns = find_columns(table, None)
    except DataError:
        return False
    return not columns.assumed or columns.indices[-1] in labels
