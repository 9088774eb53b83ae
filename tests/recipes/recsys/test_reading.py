import bz2
import gzip
import lzma

import pytest

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.reading import key_of, read_ratings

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
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r").strip(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    **{module.__name__: module.compress(CLEAN.encode("utf-16")) for module in (gzip, bz2, lzma)},
}


def read(tmp_path, content, columns=None):
    path = tmp_path / "ratings"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(zip(*(each.tolist() for each in read_ratings(path, columns)), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == [(key_of(user), key_of(item), value) for user, item, value in ROWS]


@pytest.mark.parametrize("columns", [["wer", "Was", "Note"], ["3", "1", "2"]])
def test_columns_can_be_chosen(tmp_path, columns):
    assert read(tmp_path, written("{i},{r},{u}", "was,Note,wer\n"), columns) == read(tmp_path, CLEAN)


def test_keys_are_stable_and_ids_are_text():
    assert key_of("7") == -9038873097560174361 != key_of("007")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("user,item,rating\n", "no ratings below the header on line 1"),
        ("1,2\n3,4\n", "line 1: expected a user, an item and a rating"),
        (CLEAN + "\n1,2,nan\n", "line 7: the rating 'nan' is not a number"),
        (CLEAN + "1,2\n", "line 6: expected 3 fields, and found 2"),
        (CLEAN + "1,2,4,5\n", "line 6: expected 3 fields, and found 4"),
        (CLEAN + "1,,4\n", "line 6: the item is missing"),
        (CLEAN + '1,"2,4\n1,2,3\n', "line 6: a quote is left open"),
        ("1,2,n/a\n1,2,3\n", "line 1: the rating 'n/a'"),
        ("u1,i2,n/a\nu1,i2,3\n", "line 1: the rating 'n/a'"),
        ("ann,book,\nbob,book,3\n", "line 1: the rating is missing"),
        ("user,item,timestamp\n1,2,881250949\n", "which of .* is the rating column"),
        ("rating,who,what\n1,2,3\n", "which of .* is the user or item column"),
        (",who,what,grade\n0,1,2,3\n", "first column has no name"),
        ("user,item,rating\n0,1,2,3\n", "3 names and the rows 4 fields"),
        ("user,item,rating,rating\n0,1,2,3\n", "two columns are named 'rating'"),
        (b"PK\x03\x04", "a zip archive"),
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
