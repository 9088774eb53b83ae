"""Cases whose contenders the tests control."""

import torch

from tilewright.bench.case import Case, Workload
from tilewright.bench.contenders import IMAGE_FORMATS, function_contenders


def made_up_case(ours=torch.tanh, theirs=torch.tanh, name="made-up", grad=True):
    def build(setup):
        x = setup.randn(2, 3, 4, 5, grad=grad)
        return Workload(function_contenders(ours, theirs, [x], IMAGE_FORMATS), bytes_moved=2 * x.nbytes)

    return Case(name, "a [bold]small[/bold] case", build)
