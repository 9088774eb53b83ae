import json
import re
import sys

import pytest
import torch

from tests.bench.made_up import made_up_case
from tilewright.cases import catalog
from tilewright.cases.declaration import benchmark
from tilewright.cases.workload import Contender, Workload

QUICK = ("--peers", "eager", "--seconds", "0")


@pytest.fixture(autouse=True)
def cases(monkeypatch):
    made_up = [made_up_case(name="good-a"), made_up_case(name="good-b"), made_up_case(ours=torch.sin, name="wrong")]
    monkeypatch.setattr(catalog, "all_cases", lambda: made_up)


def test_list_shows_the_cases_that_match(tilewright):
    assert tilewright("bench", "--list", "*-b", "wrong").out == (
        "good-b  a [bold]small[/bold] case, with gradients\nwrong   a [bold]small[/bold] case, with gradients\n"
    )
    listed = json.loads(tilewright("bench", "--list", "--json").out)["cases"]
    assert [case["family"] for case in listed] == ["good", "good", "wrong"]


def test_the_table_has_a_row_for_each_contender(tilewright):
    status, out, _ = tilewright("bench", "good", *QUICK)
    assert status == 0
    assert "good-a  a [bold]small[/bold] case" in out
    median_and_spread, rate_and_share = r"N\w+ +[\d.]+ [um]?s +[\d.]+% +", r"[\d.]+ GB/s +\d+%\n"
    assert len(re.findall(rf"tilewright {median_and_spread}{rate_and_share}", out)) == 2
    assert len(re.findall(rf"eager {median_and_spread}[\d.]+x +{rate_and_share}", out)) == 2
    assert re.search(r"good +2 +[\d.]+x +[\d.]+x\n$", out)


def test_json_holds_every_case_and_a_failure_sets_the_status(tilewright):
    status, out, err = tilewright("bench", "--json", "--dtype", "bfloat16", "--device", "cpu", *QUICK)
    document = json.loads(out)
    good, _, wrong = document["cases"]
    assert (status, err) == (1, "tilewright: 1 of 3 cases failed: wrong\n")
    assert (document["dtype"], document["device"], document["families"][0]["cases"]) == ("bfloat16", "cpu", 2)
    ours, eager = (min(each["median_seconds"] for each in good["measurements"][at : at + 2]) for at in (0, 2))
    assert good["ratio"] == eager / ours
    assert "disagrees" in wrong["failure"] and wrong["measurements"] == []


def test_plot_draws_each_case(tilewright, tmp_path):
    assert tilewright("bench", "good", "--plot", tmp_path / "chart.svg", *QUICK).status == 0
    chart = (tmp_path / "chart.svg").read_text()
    assert "<svg" in chart and "good-a" in chart and "good-b" in chart


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[/nope]"], "no case matches '[/nope]'"),
        (["--peers", "jax"], "unknown peer 'jax'"),
        (["--device", "tpu"], "unknown device 'tpu'"),
        (["--plot", "chart.txt"], "cannot draw chart.txt"),
        (["--plot", "no/such/chart.png"], "cannot write no/such/chart.png"),
    ],
)
def test_a_wrong_request_fails_before_anything_is_timed(tilewright, arguments, message):
    status, out, err = tilewright("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"tilewright: {message}")


def test_plot_says_what_to_install(tilewright, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = tilewright("bench", "--plot", "chart.png")
    assert (status, out) == (1, "")
    assert "pip install matplotlib" in err


def test_a_case_that_asks_for_it_shows_extra_memory(tilewright, monkeypatch):
    def build(make):
        def contender(name, megabytes):
            return Contender(
                name, lambda: lambda: [torch.zeros(megabytes * 10**6, dtype=torch.uint8, device=make.device)[:1]]
            )

        contenders = [contender("tilewright", 10), contender("eager", 40)]
        return Workload(contenders, counted=(5, "keys/s"), measures_memory=True, memory_landmarks={"input": 2_500_000})

    monkeypatch.setattr(catalog, "all_cases", lambda: [benchmark("hungry", "", build), made_up_case()])
    out = tilewright("bench", *QUICK).out
    assert len(re.findall(r"[\d.]+ keys/s\n", out)) == 2
    assert re.search(r"  extra memory: tilewright [\d.]+ MB; eager [\d.]+ MB, [\d.]+x ours; input 2.5 MB\n", out)
    assert out.count("extra memory") == 1
    hungry, plain = json.loads(tilewright("bench", "--json", *QUICK).out)["cases"]
    assert [each["memory_ratio"] for each in hungry["measurements"]] == [1, pytest.approx(4, rel=0.2)]
    assert {each["extra_memory_bytes"] for each in plain["measurements"]} == {None}
