import torch
import triton
import triton.language as tl

from tilewright.runtime.launch import checked_mode, launch


@triton.jit
def copy_after_prefetch(out_ptr, x_ptr, distance, n):
    offs = tl.arange(0, 64)
    tl.load(x_ptr + distance + offs, offs < n, volatile=True)
    tl.load(x_ptr + distance + offs * n, offs < n, volatile=True)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < n, volatile=True), offs < n)


def test_a_volatile_load_that_nothing_reads_does_not_wait_for_memory():
    x, out = torch.arange(50.0), torch.zeros(50)
    # No page lies at this distance, so only a prefetch can go there.
    with checked_mode(False):
        launch(copy_after_prefetch, (1,), out, x, 2**58, 50)
    assert torch.equal(out, x)
