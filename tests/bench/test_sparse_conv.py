import pytest
import torch

from tilewright.bench.runner import Runner
from tilewright.cases.catalog import benchmarks
from tilewright.cases.families import sparse_conv
from tilewright.cases.maker import Maker
from tilewright.cases.scans import SCAN_VARIABLE, lidar_scan
from tilewright.cases.workload import BenchError


def test_the_generated_scan_is_as_sparse_as_a_real_one(monkeypatch):
    monkeypatch.delenv(SCAN_VARIABLE, raising=False)
    problem = sparse_conv.Problem(Maker(torch.device("cpu"), torch.float32), True, False)
    sites, pairs = len(problem.coords), sum(len(readers) for readers, _ in problem.rulebook())
    assert (sites, pairs / sites) == pytest.approx((13_400, 4.2), rel=0.03)


def test_a_scan_is_read_from_the_named_file(tmp_path, monkeypatch):
    points, path = torch.randn(5, 4), tmp_path / "scan.bin"
    monkeypatch.setenv(SCAN_VARIABLE, str(path))
    with pytest.raises(BenchError, match=f"cannot read {SCAN_VARIABLE}"):
        lidar_scan()
    path.write_bytes(points.numpy().tobytes())
    assert torch.equal(lidar_scan(), points)
    path.write_bytes(b"short")
    with pytest.raises(BenchError, match="four float32"):
        lidar_scan()


@pytest.mark.parametrize("columns", [3, 5, 6])
def test_a_scan_of_another_width_is_refused(tmp_path, monkeypatch, columns):
    monkeypatch.delenv(SCAN_VARIABLE, raising=False)
    scan, path = lidar_scan(), tmp_path / "scan.bin"
    monkeypatch.setenv(SCAN_VARIABLE, str(path))
    scan.numpy().tofile(path)
    assert torch.equal(lidar_scan(), scan)
    torch.cat([scan, scan[:, 3:], scan[:, 3:]], 1)[:, :columns].numpy().tofile(path)
    with pytest.raises(BenchError, match=f"may have .*{columns}.*four float32"):
        lidar_scan()


def test_spconv_agrees_and_is_timed_on_one_thread_and_on_all():
    pytest.importorskip("spconv")
    threads = torch.get_num_threads()
    report = Runner(torch.device("cpu"), torch.float32, ["spconv"], seconds=0).run(
        benchmarks(["sparse_conv-cached-fwd"])[0]
    )
    assert (report.failure, report.skipped, torch.get_num_threads()) == (None, {}, threads)
    assert [each.variant for each in report.measurements if each.contender == "spconv"] == ["1 thread", "unchecked"]
