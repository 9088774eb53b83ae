"""Cases whose contenders the tests control."""

import torch

from tilewright.cases.declaration import Operator, passes, tensors


def made_up_case(ours=torch.tanh, theirs=torch.tanh, name="made-up", grad=True):
    operator = Operator(ours, theirs, tensors, "a [bold]small[/bold] case", bytes_moved=passes(2, 2), both_layouts=True)
    return operator.benchmark(name, (2, 3, 4, 5), derivatives=int(grad))
