import json

import pytest

from tests.verify import planted
from tilewright.cases import catalog
from tilewright.cases.case import Case
from tilewright.cli.audit import TargetName
from tilewright.runtime.targets import GPU_TARGETS


def test_check_prints_versions_and_a_row_for_each_dtype(tilewright):
    status, out, _ = tilewright("check", "matmul-tiny", "--device", "cpu")
    assert status == 0
    assert all(name in out for name in ("triton: ", "torch: ", "hardware: ", "C compiler: "))
    assert [line.split()[1] for line in out.splitlines() if line.endswith(" ok")] == [
        "float32",
        "bfloat16",
        "float16",
        "float64",
    ]


def test_check_fails_on_a_wrong_result(tilewright, monkeypatch):
    wrong = Case("wrong-[red]", lambda x: x + 1, lambda x: x + 2, lambda make: [make.randn(3)])
    monkeypatch.setattr(catalog, "all_cases", lambda: [wrong])
    status, out, err = tilewright("check", "--device", "cpu")
    assert (status, err) == (1, "tilewright: 1 of 1 checks failed\n")
    assert "wrong-[red]" in out and "FAILED: our root-mean-square error is 1," in out
    assert json.loads(tilewright("check", "--device", "cpu", "--json").out)["checks"][0]["our_error"] == pytest.approx(
        1
    )


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["check", "matmull"], 1, "no case matches 'matmull'"),
        (["check", "matmul-64-bit"], 1, "only compiled"),
        (["check", "--device", "tpu"], 1, "unknown device"),
        (["audit", "--target", "sm_50"], 2, "sm_80"),
        (["audit", "nothing"], 1, "no case matches"),
    ],
)
def test_bad_arguments(tilewright, arguments, status, words):
    outcome = tilewright(*arguments)
    assert outcome.status == status
    assert words in outcome.err


def test_audit_offers_every_target():
    assert list(TargetName) == list(GPU_TARGETS)


def test_audit_reports_the_code_of_a_real_launch(tilewright):
    status, out, _ = tilewright("audit", "matmul-large-nt", "--target", "sm_90", "--json")
    (launch,) = json.loads(out)["targets"]["sm_90"]
    assert (status, launch["kernel"], launch["tile"]) == (0, "persistent_gemm_kernel", "128x256x64 w8 s3")
    assert {kind: list(names) for kind, names in launch["instructions"].items()} == {
        "tensor_core": ["HGMMA"],
        "async_copy": ["UTMALDG"],
    }


def test_audit_fails_on_a_fault(tilewright, monkeypatch):
    monkeypatch.setattr(catalog, "all_cases", lambda: [planted.FAULTY["compiled out"]])
    status, out, err = tilewright("audit", "unchecked", "--target", "sm_80")
    assert (status, err) == (1, "tilewright: the audit found 1 fault\n")
    assert "FAULT sm_80: unchecked-index bfloat16: lookup: an index check was compiled out" in out
