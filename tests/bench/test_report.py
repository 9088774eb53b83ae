import pytest

from tilewright.bench.report import CaseReport, Cost, FamilySummary, Measurement, summarize_families
from tilewright.bench.timing import Timing
from tilewright.cases.declaration import benchmark


def report_of(name, seconds):
    measurements = [Measurement(*label.partition(" ")[::2], Timing([each] * 5)) for label, each in seconds.items()]
    return CaseReport(benchmark(name, "", None), measurements, Cost(amount=8, ceiling=16, rate_unit="GFLOP/s"))


def test_the_ratio_is_against_the_fastest_variant_of_the_fastest_peer():
    report = report_of("a", {"tilewright X": 5, "tilewright Y": 2, "eager X": 3, "eager Y": 9, "compile X": 4})
    assert [each.label for each in report.fastest_variants.values()] == ["tilewright Y", "eager X", "compile X"]
    document = report.as_json()
    assert (document["ratio"], document["fastest_peer"]) == (1.5, "eager X")
    assert document["measurements"][4] == {
        "contender": "compile",
        "variant": "X",
        "median_seconds": 4,
        "spread": 0,
        "rounds": 5,
        "ratio": 2,
        "rate": 2,
        "share_of_ceiling": 0.125,
        "extra_memory_bytes": None,
        "memory_ratio": None,
    }


def test_a_family_is_summed_up_by_the_cases_that_had_a_peer():
    reports = [
        report_of("gemm-a", {"tilewright": 1, "eager": 8}),
        report_of("gemm-b", {"tilewright": 2, "eager": 1}),
        report_of("gemm-c", {"tilewright": 2}),
        report_of("conv-failed", {}),
    ]
    assert summarize_families(reports) == [FamilySummary("gemm", 2, pytest.approx(2), 0.5)]
