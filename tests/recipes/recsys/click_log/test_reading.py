import gzip
import math
import os
import threading
import tracemalloc

import pytest
import torch

import tilewright as tw
from tests.recipes.recsys.click_log.logs import AVAZU_NAMES, CRITEO_NAMES, avazu_rows, criteo_rows, joined, shop_log
from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.click_log import data
from tilewright.recipes.recsys.click_log.data import ClickLog, split
from tilewright.recipes.recsys.click_log.recognition import asks_for_click_log
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings
from tilewright.recipes.recsys.reading import read_ratings
from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.schedule import Schedule

CPU = torch.device("cpu")
ROWS = criteo_rows(30)
RAW, NAMED = joined(ROWS, "\t"), joined([CRITEO_NAMES, *ROWS])
AS_FLOATS = [[each and f"{each}.0" for each in row[:14]] + row[14:] for row in ROWS]
FORMS = {
    "as distributed": RAW,
    "gzip": gzip.compress(RAW.encode()),
    "header": NAMED,
    "bom and crlf": "\ufeff" + NAMED.replace("\n", "\r\n"),
    "utf-16": RAW.encode("utf-16"),
    "blank rows": "\n" + NAMED + "\n" + "," * 39 + "\n\n",
    "no last line end": RAW[:-1],
    "quotes": joined([[f'"{each}"' for each in row] for row in [CRITEO_NAMES, *ROWS]]),
    "quotes after spaces": joined([[f'"{each}"' for each in row] for row in [CRITEO_NAMES, *ROWS]], ", "),
    "spaces": NAMED.replace(",", " , "),
    "colons": NAMED.replace(",", "::"),
    "floats": joined([CRITEO_NAMES, *AS_FLOATS]),
    "decimal commas": joined([CRITEO_NAMES, *AS_FLOATS], ";").replace(".", ","),
    "named gaps": joined([[each or "NA" for each in row[:14]] + row[14:] for row in ROWS], "\t"),
    "truths": joined([[str(row[0] == "1"), *row[1:]] for row in ROWS], "\t"),
    "signs": joined([["1" if row[0] == "1" else "-1", *row[1:]] for row in ROWS], "\t"),
    "titles": "Clicks of May, 2024\n# exported\n" + NAMED,
    "joined": joined([CRITEO_NAMES, *ROWS[:9], CRITEO_NAMES, *ROWS[9:]]),
    "trailing tabs": joined(ROWS, "\t", "\t\n"),
    "trailing commas": joined([CRITEO_NAMES]) + joined(ROWS, ",", ",\n"),
    "index of pandas": joined([["", *map(str, range(40))], *([str(n), *row] for n, row in enumerate(ROWS))]),
    "id of kaggle": joined([["Id", *CRITEO_NAMES], *([str(n), *row] for n, row in enumerate(ROWS))]),
}


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_CHUNK_ROWS", 7)

    def write(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "log"

    return write


def read(path, **options):
    log = ClickLog(ClickLogSettings(data=path, **options))
    return [torch.cat(parts) for parts in zip(*(each.contents() for each in log.parsed(log.lines())), strict=True)]


def layout_of(path, **options):
    return str(ClickLog(ClickLogSettings(data=path, **options)).layout)


def own_key(name):
    return int.from_bytes(name.encode(), "little", signed=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_like_a_clean_one(written, form):
    path = written(FORMS[form])
    assert asks_for_click_log({"data": path})
    amounts, keys, labels = read(path)
    numbers = torch.tensor([[float(each or 0) for each in row[1:14]] for row in ROWS])
    torch.testing.assert_close(amounts, numbers.sign() * numbers.abs().log1p())
    assert keys.tolist() == [list(map(own_key, row[14:])) for row in ROWS]
    assert labels.tolist() == [int(row[0]) for row in ROWS]


def test_the_columns_and_every_skipped_line_are_told(written):
    path = written("Export\n" + RAW + "# end\n")
    assert ClickLog(ClickLogSettings(data=path)).description.split("; ") == [
        f"{path}: a click log of 30 rows, {sum(row[0] == '1' for row in ROWS) / 30:.1%} clicked",
        "label = column 1 'label'",
        "13 dense = columns 2-14 'I1'-'I13'",
        "26 categorical = columns 15-40 'C1'-'C26'",
        "skipped as a title, comment or repeated header: lines 1, 32",
    ]


def test_all_features_of_avazu_are_categorical_and_its_id_is_left_out(written):
    path = written(joined([AVAZU_NAMES, *avazu_rows(40)]))
    assert asks_for_click_log({"data": path})
    expected = "label = column 2 'click'; 8 categorical = columns 3-10 'hour'-'C20'; 1 left out = column 1 'id'"
    assert layout_of(path) == expected


GENERAL = "age,zip,ad-slot,price,won,shop_id\n" + "".join(
    f"{20 + n},{1000 + n % 7},slot {n % 3},{n / 4},{n % 2},{n % 5}\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("options", "dense", "categorical"),
    [
        ({"dense": "age,price"}, [1, 4], [2, 3, 6]),
        ({"dense": ""}, [], [1, 2, 3, 4, 6]),
        ({"categorical": "ZIP, ad-slot"}, [1, 4], [2, 3]),
        ({"categorical": "zip-ad-slot", "dense": "4", "label": "5"}, [4], [2, 3]),
        ({"ignore": "1-2"}, [4], [3, 6]),
    ],
)
def test_options_choose_the_columns(written, options, dense, categorical):
    layout = ClickLog(ClickLogSettings(data=written(GENERAL), **options)).layout
    numbers = [[each + 1 for each in columns] for columns in ([layout.label], layout.dense, layout.categorical)]
    assert numbers == [[5], dense, categorical]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "columns 1-2 'age'-'zip' may hold amounts or ids.*whole numbers.*--dense"),
        ({"dense": "agee"}, "--dense has 'agee', which is no column"),
        ({"dense": "2-7"}, "--dense has '2-7', which is no column; the file has 6 columns"),
        ({"dense": "age", "ignore": "1"}, "column 1 'age' is in both --dense and --ignore"),
        ({"label": "1-2"}, "--label must be one column, not 2"),
        ({"dense": "1,2,4,6", "ignore": "3"}, "no column is categorical"),
        ({"dense": "ad-slot"}, "line 2, column 3 'ad-slot': the value 'slot 0' is not a number"),
        ({"dense": "", "label": "age"}, "line 2, column 1 'age': the label '20' is neither 0 nor 1"),
    ],
)
def test_unclear_or_wrong_columns_are_refused(written, options, message):
    with pytest.raises(DataError, match=message):
        read(written(GENERAL), **options)


def test_a_header_may_have_names_that_read_as_numbers(written):
    layout = layout_of(written("No,label,7\na,0,0.5\nb,1,1.5\n"))
    assert layout == "label = column 2 'label'; 1 dense = column 3 '7'; 1 categorical = column 1 'No'"


def test_ids_are_text_of_any_length(written):
    names = ["7", "007", "7.0", " 7 ", "", "Köln", "Ko\u0308ln", "x" * 16, "x" * 100, "x" * 99 + "y", '"a, ""b""\nc"']
    _, keys, _ = read(written("label,name,note\n" + "".join(f'1,{each},12" disc\n' for each in names)), ignore="note")
    short = list(map(own_key, ["7", "007", "7", "7", "", "Köln", "Köln"]))
    assert keys[:, 0].tolist() == [*short, *tw.nn.string_keys(names[7:10]).tolist(), own_key('a, "b" c')]


@pytest.mark.parametrize(("decimal", "value"), [(DecimalMark.POINT, 1234), (DecimalMark.COMMA, 1.234)])
@pytest.mark.parametrize("rows_before", [1, 300])
def test_an_ambiguous_number_needs_its_decimal_mark(written, decimal, value, rows_before):
    path = written("label;price;shop\n" + "0;7;a\n" * rows_before + "1;1,234;b\n")
    with pytest.raises(DataError, match=f"line {rows_before + 2}.*--decimal"):
        read(path, dense="price")
    assert read(path, dense="price", decimal=decimal)[0][-1, 0] == pytest.approx(math.log1p(value))


def with_field(line, column, field):
    rows = [list(row) for row in [CRITEO_NAMES, *ROWS]]
    rows[line - 1][column - 1] = field
    return joined(rows)


BAD_FILES = {
    "line 20, column 1 'label': the label '2' is neither 0 nor 1": with_field(20, 1, "2"),
    "line 2, column 1 'label': the label is missing": with_field(2, 1, ""),
    "line 9, column 3 'I2': the value '12x' is not a number": with_field(9, 3, "12x"),
    "line 9, column 3 'I2': the value 'inf' is not a number": with_field(9, 3, "inf"),
    "line 5, column 15 'C1': a spreadsheet has rounded": with_field(5, 15, "6.8E+12"),
    "line 5, column 15 'C1': the field has 4,096 bytes or more": with_field(5, 15, "x" * 5000),
    "line 12: expected 40 fields, and found 41": with_field(12, 20, "a,b"),
    "line 33: expected 40 fields, and found 3": NAMED + "\n1,2,3",
    "line 12: a quote is left open": with_field(12, 20, '"a'),
    "line 1: the header has 39 names, and the rows have 40 fields": joined([CRITEO_NAMES[1:], *ROWS]),
    "no column looks like a label": joined([row[1:] for row in ROWS], "\t"),
    "the label may be column 1 'click' or column 2 'label'": "click,label,shop\n0,1,a\n",
    "column 2 'price' may hold amounts or ids": "click,price,shop\n0,$4.50,a\n1,$12.00,b\n",
    "it holds no rows": joined([CRITEO_NAMES]),
    "cannot read it": gzip.compress(joined(criteo_rows(1500)).encode())[:-9],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(written, message):
    path = written(BAD_FILES[message])
    with pytest.raises(DataError, match=message) as caught:
        read(path)
    assert str(caught.value).count(str(path)) == 1


@pytest.mark.parametrize(
    ("template", "header", "is_click_log"),
    [
        ("{c},{u},{i},{n},x", "", True),
        ("{u},{i},{n},{c},x", "a,b,c,click,d\n", True),
        ("{c},{u},{i},{n},x", "click,user,item,c,d\n", False),
        ("{u},{i},4,{c},x", "user,item,score,click,d\n", False),
        ("{u},{i},{c},881250949,x", "kunde,ware,label,zeit,text\n", False),
        ("{sorted_user},{i},4,881250949,x", "", False),
        ("{c},{u},{i}", "", False),
    ],
)
def test_a_file_of_ratings_is_not_taken_for_a_click_log(written, template, header, is_click_log):
    rows = (template.format(n=n, u=n % 30, i=n % 47, c=n % 2, sorted_user=n // 50) + "\n" for n in range(100))
    path = written(header + "".join(rows))
    assert asks_for_click_log({"data": path}) == is_click_log
    assert asks_for_click_log({"data": path, "label": "1"})
    assert not asks_for_click_log({"data": path, "columns": "1,2,3"})


def test_a_pipe_may_hold_ratings_but_no_click_log(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(DataError, match="cannot come from a pipe"):
        read(pipe)
    assert not asks_for_click_log({"data": pipe})
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(b"a,b,1\nc,d,5\n")], daemon=True).start()
    assert read_ratings(pipe).values.tolist() == [1, 5]


def numbered_log(written, rows, **options):
    """A row's only key tells its number."""
    path = written("label,row,note\n" + "".join(f"{n // 3 % 2},{n},x\n" for n in range(rows)))
    settings = ClickLogSettings(data=path, categorical="row", **options)
    return settings, *split(ClickLog(settings), settings, CPU)


def row_numbers(batch):
    return [int(key.to_bytes(8, "little").rstrip(b"\0")) for key in batch[1][:, 0].tolist()]


def test_an_epoch_has_each_training_row_once_shuffled_within_the_buffer(written):
    settings, train, test = numbered_log(written, 205, epochs=2, batch_size=8, shuffle_buffer=30)
    schedule = Schedule(settings, len(train), CPU, settings.shuffle_window())
    batches = [row_numbers(train.batch(indices)) for _, indices in schedule.batches(0)]
    held_out = row_numbers(test.batch(torch.arange(len(test))))
    assert [each // 10 for each in held_out] == list(range(20)) and len(batches) == schedule.steps == 48
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:24], batches[24:]))
    in_order = sorted(set(range(205)) - set(held_out))
    assert first != second and in_order not in (first, second)
    for start in range(0, 185, 32):
        assert sorted(first[start : start + 32]) == sorted(second[start : start + 32]) == in_order[start : start + 32]
    _, fresh, _ = numbered_log(written, 205, batch_size=8, shuffle_buffer=30)
    assert [row_numbers(fresh.batch(indices)) for _, indices in schedule.batches(14)] == batches[14:]


def test_the_test_set_is_bounded_and_needs_both_labels(written, monkeypatch):
    monkeypatch.setattr(data, "_MOST_TEST_ROWS", 10)
    _, train, test = numbered_log(written, 300)
    assert (len(train), len(test)) == (290, 10)
    with pytest.raises(DataError, match="AUC needs a row with a click and one without among the 1 test rows"):
        numbered_log(written, 12)


def test_a_file_that_shrinks_during_a_run_is_reported(written):
    settings, train, _ = numbered_log(written, 200)
    settings.data.write_text("label,row,note\n0,0,x\n")
    with pytest.raises(DataError, match="has become shorter"):
        train.batch(torch.arange(3))


def test_a_longer_file_takes_no_more_memory(tmp_path):
    header, rows = shop_log(10_000).split("\n", 1)
    peaks = []
    for copies in (2, 2, 16):
        (tmp_path / "log").write_bytes(gzip.compress(f"{header}\n{rows * copies}".encode(), 1))
        tracemalloc.start()
        assert ClickLog(ClickLogSettings(data=tmp_path / "log")).rows == 10_000 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3 * len(rows)
