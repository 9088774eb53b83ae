from pathlib import Path

import pytest

from tilewright.cases.case import Size
from tilewright.cases.catalog import benchmarks, checked_cases
from tilewright.common.errors import TilewrightError


def names(select, *patterns):
    return [case.name for case in select(patterns)]


@pytest.mark.parametrize(("command", "select"), [("bench", benchmarks), ("check", checked_cases)])
def test_what_a_pattern_chose_at_the_release_it_still_chooses(command, select):
    """The files list the cases of version 0.1.0. A pattern was a glob for a name or for its first words."""
    released = (Path(__file__).parent / "release" / f"{command}.txt").read_text().split()
    patterns = {name.rsplit("-", dropped)[0] for name in released for dropped in range(name.count("-") + 1)}
    for pattern in patterns:
        chosen = {name for name in released if f"{name}-".startswith(f"{pattern}-")}
        assert chosen <= set(names(select, pattern)), pattern


def test_no_two_checked_cases_share_a_name():
    assert len(set(names(checked_cases))) == len(checked_cases())


def test_a_benchmarks_name_starts_with_its_family_and_chooses_no_other():
    for case in benchmarks():
        assert case.name.startswith(f"{case.family}-") and benchmarks([case.name]) == [case]


def test_a_family_has_one_name_in_every_command():
    assert {"conv2d-odd", "conv2d-3x3"} <= set(names(checked_cases, "conv")) and "conv-1x1-fwd" in names(
        benchmarks, "conv"
    )
    assert {"sgd-odd", "adamw-large"} <= set(names(checked_cases, "OPTIM"))
    assert {case.size for case in benchmarks(["conv"])} == {Size.BENCHMARK}


def test_cases_are_chosen_by_first_words_or_glob_in_their_own_order():
    squares = [f"gemm-1024-{layout}" for layout in ("nn", "nt", "tn", "tt")]
    assert names(benchmarks, "gemm-1024") == names(benchmarks, "GEMM-1024-??") == squares
    assert names(benchmarks, "gemm-1024-tt", "train", "gemm-1024") == [*squares, "train-mnist"]
    assert names(benchmarks, "conv-mnist*-fwd") == ["conv-mnist-1-fwd", "conv-mnist-2-fwd"]


@pytest.mark.parametrize(("pattern", "hint"), [("gem", r"did you mean gemm\?"), ("zzz", "the families are .*conv, ")])
def test_a_pattern_that_matches_nothing_is_an_error(pattern, hint):
    with pytest.raises(TilewrightError, match=f"no case matches '{pattern}'; {hint}"):
        benchmarks(["conv", pattern])
