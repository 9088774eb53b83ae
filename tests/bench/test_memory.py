import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tilewright.bench.memory import extra_peak_bytes

CPU = torch.device("cpu")
MB = 10**6


def briefly_hold(megabytes, device=CPU):
    """In pieces small enough for malloc to keep when they are freed."""
    pieces = [torch.ones(MB // 10, dtype=torch.uint8, device=device) for _ in range(10 * megabytes)]
    time.sleep(0.05)
    del pieces


def megabytes_of(call, device=CPU):
    call()
    return extra_peak_bytes(call, device) / MB


def test_memory_that_is_freed_and_used_again_counts_each_time(device):
    assert megabytes_of(lambda: briefly_hold(30, device), device) == pytest.approx(30, abs=3)


def test_other_threads_count():
    with ThreadPoolExecutor(1) as pool:
        assert megabytes_of(lambda: pool.submit(briefly_hold, 20).result()) == pytest.approx(20, abs=3)


def test_a_result_counts_and_what_was_there_before_does_not(device):
    there = torch.ones(40 * MB, dtype=torch.uint8, device=device)
    assert megabytes_of(there.clone, device) == pytest.approx(40, abs=3)
    assert megabytes_of(lambda: there.add_(1), device) < 3


def test_anonymous_mappings_count_and_mapped_files_do_not(tmp_path):
    def touch(descriptor):
        with mmap.mmap(descriptor, 30 * MB, flags=mmap.MAP_PRIVATE) as pages:
            for at in range(0, len(pages), mmap.PAGESIZE):
                if descriptor == -1:
                    pages[at] = 1
                assert pages[at] == 1
            time.sleep(0.05)

    (tmp_path / "file").write_bytes(b"\1" * (30 * MB))
    with open(tmp_path / "file", "rb") as file:
        assert megabytes_of(lambda: touch(file.fileno())) < 3
    assert megabytes_of(lambda: touch(-1)) == pytest.approx(30, abs=3)


def test_the_unused_part_of_a_huge_page_does_not_count():
    def touch_one_byte_a_megabyte():
        with mmap.mmap(-1, 30 * MB, flags=mmap.MAP_PRIVATE) as pages:
            pages.madvise(mmap.MADV_HUGEPAGE)
            pages[::MB] = b"\1" * 30
            time.sleep(0.05)

    def setting():
        return [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("THP_enabled")]

    before = setting()
    assert megabytes_of(touch_one_byte_a_megabyte) < 3
    assert setting() == before
