import bz2
import gzip
import lzma

import pytest

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.reading import key_of, read_ratings
from tilewright.recipes.recsys.settings import DecimalMark

ROWS = [("007", "10", 4.5), ("7", "b-1", 1.0), ("José", "10", 3.0), ("#9", "242", 5.0)]


def written(template, header="", end="\n"):
    return header + "".join(template.format(u=user, i=item, r=f"{value:g}") + end for user, item, value in ROWS)


CLEAN = written("{u},{i},{r}", "user,item,rating\n")
FORMS = {
    "comma": CLEAN,
    "no header": written("{u},{i},{r}"),
    "tab": written("{u}\t{i}\t{r}\t881250949"),
    "colons": written("{u}::{i}::{r}::881250949"),
    "spaces": written("  {u}   {i} {r} ", "Ratings of May, as exported\n"),
    "decimal commas": written("{u};{i};{r}").replace(".", ","),
    "decimal commas and spaces": written("{u} {i} {r}").replace(".", ","),
    "recbole": written("{u}\t{i}\t{r}", "user_id:token\titem_id:token\trating:float\n"),
    "reordered": written("3,{r},{i},{u}", ",Rating,movieId,User ID\n"),
    "unknown names": written("{u},{i},{r}", "Kunde,Ware,Note\n"),
    "quotes": written('"{u}","a, ""b""\nc","{i}","{r}"', '"user","review","item","rating"\n'),
    "titles": "Ratings 2024,,\n\nsep=,\n# user,item,5\n" + CLEAN + ",,\n\n",
    "joined": CLEAN.replace("José", "\ufeffuser,item,rating\nJosé"),
    "trailing commas": written("{u}, {i}, {r},", "user,item,rating\n"),
    "float ids": CLEAN.replace("10,", "10.0,"),
    "header in a comment": written("{u} {i} 881250949 {r}", "# user item timestamp rating\n"),
    "lists in a field": written("{u},{i},{r},1;2;3", "Kunde,Ware,Note,Verlauf\n"),
    "prose over lines": written('{u}\t{i}\t{r}\t"seen 2 times, or 3, ok\nand 5 more, 6, 7\nfine"'),
    "quote in a field": written('{u}\t{i}\t{r}\t"Best" on a 12" disc'),
    "colours in a field": written("{u},{i},{r},\x1b[1mgood\x1b[0m"),
    "title like a signature": "BZh export\n" + CLEAN,
    "title like an image": "GIF89a views\n" + CLEAN,
    "open quote in the last field": written("{u},{i},{r},fine").removesuffix("fine\n") + '"Best\n',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r").strip(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    **{module.__name__: module.compress(CLEAN.encode("utf-16")) for module in (gzip, bz2, lzma)},
}


def read(tmp_path, content, columns=None, decimal=None):
    path = tmp_path / "ratings"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(zip(*(each.tolist() for each in read_ratings(path, columns, decimal)[:3]), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == [(key_of(user), key_of(item), value) for user, item, value in ROWS]


@pytest.mark.parametrize("columns", [["wer", "Was", "Note"], ["3", "1", "2"]])
def test_columns_can_be_chosen(tmp_path, columns):
    assert read(tmp_path, written("{i},{r},{u}", "was,Note,wer\n"), columns) == read(tmp_path, CLEAN)


def log_of(template, header=""):
    rows = ({"n": n, "u": n % 30, "i": n % 47, "r": n % 5 + 1} for n in range(100))
    return header + "".join(template.format(**each) + "\n" for each in rows)


@pytest.mark.parametrize(
    ("template", "header", "columns"),
    [
        ("{n},{u},{i},{r}", "nr,kunde,ware,note\n", "2,3,4"),
        ("{n},{u},{i},{r}", "", "2,3,4"),
        ("{u} {i} 8812509{n} {r}", "", "1,2,4"),
        ("{r},{u},{i}", "note,kunde,ware\n", "kunde,ware,note"),
        ("{u},{r},{i}", "", "1,3,2"),
        ("{u},{i},{n},{r}", "user,song,video,rating\n", "user,song,rating"),
        ("{u},{i},{r},1", "user,item,score,click\n", "user,item,score"),
    ],
)
def test_ambiguous_columns_must_be_chosen(tmp_path, template, header, columns):
    with pytest.raises(DataError, match="--columns"):
        read(tmp_path, log_of(template, header))
    assert read(tmp_path, log_of(template, header), columns.split(",")) == read(tmp_path, log_of("{u},{i},{r}"))


@pytest.mark.parametrize("template", ["{n},{u},{i},{r}000", "{u},{i},88125090{n}"])
def test_row_numbers_are_no_users_and_times_are_no_ratings(tmp_path, template):
    with pytest.raises(DataError, match="--columns"):
        read(tmp_path, log_of(template))


def test_the_label_of_a_click_log_is_no_user(tmp_path):
    content = "".join(f"{n % 2}\t{n % 7}\t{n % 5}\t{n * 100}\t68fd1e64\t80e26c9b\n" for n in range(40))
    with pytest.raises(DataError, match="label of a click log"):
        read(tmp_path, content)


@pytest.mark.parametrize(("template", "last"), [("A{n},B{i},{r},881250949", 5), ("shop{r},B{i},{n}", 99)])
def test_the_first_three_columns_are_read_if_no_other_could_hold_ratings(tmp_path, template, last):
    rows = read(tmp_path, log_of(template))
    assert len(rows) == 100 and rows[-1][1:] == (key_of("B5"), last)


@pytest.mark.parametrize(
    ("spelled", "decimal", "value"),
    [
        ("1,234", "point", 1234),
        ("1,234", "comma", 1.234),
        ("1.234", "point", 1.234),
        ("1.234", "comma", 1234),
        ("1,234.5", "point", 1234.5),
        ("-1.234,5", "comma", -1234.5),
        ("1\N{NO-BREAK SPACE}234,5", "comma", 1234.5),
    ],
)
def test_an_ambiguous_number_needs_its_decimal_mark(tmp_path, spelled, decimal, value):
    content = f"a;b;7\nc;d;{spelled}\n"
    with pytest.raises(DataError, match=r"line 2: .*--decimal"):
        read(tmp_path, content)
    assert [row[2] for row in read(tmp_path, content, decimal=DecimalMark(decimal))] == [7, value]


@pytest.mark.parametrize("content", ["a;b;4,5\nc;d;1,234", "a,b,4.500\nc,d,1.234", "a\tb\t4.500\nc\td\t1.234"])
def test_the_rest_of_a_file_can_settle_the_decimal_mark(tmp_path, content):
    assert [row[2] for row in read(tmp_path, content)] == [4.5, 1.234]


def test_an_empty_id_is_one_more_id(tmp_path):
    rows = read(tmp_path, "label\tC1\tC2\n1\t\tx\n0\ty\t\n1\t\t\n", ["C1", "C2", "label"])
    assert rows == [(key_of(""), key_of("x"), 1), (key_of("y"), key_of(""), 0), (key_of(""), key_of(""), 1)]


def test_the_columns_and_every_skipped_line_are_told(tmp_path):
    (tmp_path / "log").write_text("Export\n\nstars,movie,user\n4,a,b\n# 5,c,d\nstars,movie,user\n1,,b\n")
    assert read_ratings(tmp_path / "log").remarks == [
        "user = column 3 'user', item = column 2 'movie', rating = column 1 'stars'",
        "skipped as a title, comment or repeated header: lines 1, 5, 6",
        "an empty user or item is one more id, in 1 row",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    content = ("a,b,1," + "x" * 1000 + "\n") * 300 + "José,b,2,x\n"
    assert read(tmp_path, content.encode(encoding))[-1][0] == key_of("José")


def test_joined_files_may_differ_in_encoding(tmp_path):
    rows = read(tmp_path, "José,b,1\nŁucja,b,2\n".encode() + "José,c,3\n".encode("cp1252"))
    assert [row[0] for row in rows] == [key_of("José"), key_of("Łucja"), key_of("José")]


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "cp1251"])
def test_ids_in_another_legacy_encoding_stay_apart(tmp_path, encoding):
    first, second, third = (row[0] for row in read(tmp_path, "Юля,b,1\nЯшя,b,2\nЮля,c,3\n".encode(encoding)))
    assert first == third != second


def test_keys_are_stable_and_ids_are_text():
    assert key_of("7") == -9038873097560174361 != key_of("007")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("user,item,rating\n", "it holds no ratings"),
        ("1,2\n3,4\n", "expected three or more fields.*'1,2'"),
        (CLEAN + "\n1,2,nan\n", "line 7: the rating 'nan' is not a number"),
        (CLEAN + "1,2\n", "line 6: expected 3 fields, and found 2"),
        (CLEAN + "1,2,4,5\n", "line 6: expected 3 fields, and found 4"),
        (CLEAN + "Total,,13.5\n", "line 6 sums up the rows above"),
        ("user,item,rating\n" + "a,b,2\n" * 20 + "Summe,x,40\n", "line 22 sums up the rows above"),
        (CLEAN + "1,9.78006E+12,4\n", "line 6: a spreadsheet has rounded the id"),
        ("1 2 3 881250949\n1 4 881250949\n1 2 3 881250949\n", "line 2: expected 4 fields, and found 3"),
        ('user\titem\trating\ttext\n1\t2\t3\t"Best\n4\t5\t1\tfine\n', "line 2: a quote is left open"),
        ('user,item,rating,text\n1,2,3,"Best\n4,5,1,a\n6,7,2,ever"\n8,9,3,b\n', "line 2: a quote is left open"),
        ("1,2,3\n" + CLEAN, "line 1 holds a rating, but the header comes on line 2"),
        ("user,item,rating\n" + "a,b,2\na,c,3\n" * 10 + "Mittel,,2.5\n", "line 22 sums up the rows above"),
        ('user,item,rating,text\n1,2,3,"Best\n4,5,1\n6,7,2\n', "line 2: a quote is left open"),
        (CLEAN + '1,"2,4\n1,2,3\n', "line 6: a quote is left open"),
        ("1,2,n/a\n1,2,3\n", "line 1: the rating 'n/a'"),
        ("u1,i2,n/a\nu1,i2,3\n", "line 1: the rating 'n/a'"),
        ("ann,book,\nbob,book,3\n", "line 1: the rating is missing"),
        ("user,item,timestamp\n1,2,881250949\n", "which of .*--columns"),
        ("rating,who,what\n1,2,3\n", "which of .*--columns"),
        (",who,what,grade\n0,1,2,3\n", "first column has no name"),
        ("user,item,rating\n0,1,2,3\n", "expected 3 fields, and found 4.*--columns as numbers"),
        ("user,item,rating,rating\n0,1,2,3\n", "column 3 'rating' or column 4 'rating'.*--columns"),
        (b"PK\x03\x04\x14\0\0\0", "zip, not text"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(tmp_path, content)
    assert str(caught.value).count(str(tmp_path)) == 1


def test_a_folder_or_a_missing_file_is_refused(tmp_path):
    with pytest.raises(DataError, match="is a folder"):
        read_ratings(tmp_path)
    with pytest.raises(DataError, match="No such file"):
        read_ratings(tmp_path / "absent")
