"""A spec answers as the tensor that it describes."""

import itertools
import math
import random

import pytest
import torch

from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Buffer, Spec

CPU = torch.device("cpu")


def spec_of(tensor):
    return Spec(Buffer(CPU, 0), tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def layouts(count=400):
    """Permuted, sliced and expanded tensors, with sizes of 0 and 1 among them."""
    draw = random.Random(0)
    for _ in range(count):
        shape = draw.choices([0, 1, 2, 3, 4], [1, 6, 8, 6, 6], k=draw.randrange(6))
        x = torch.empty(shape).permute(
            draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.6 else [*range(len(shape))]
        )
        x = x[tuple(draw.choice([slice(None)] * 4 + [slice(None, None, 2), slice(1, None)]) for _ in shape)]
        yield x.expand([3 if size == 1 and draw.random() < 0.3 else size for size in x.shape])


def places(x):
    """Where each element lies. The stride of a dimension of one element does not matter."""
    offset = x.offset if isinstance(x, Spec) else x.storage_offset()
    steps = [[index * stride for index in range(size)] for size, stride in zip(x.shape, x.stride(), strict=True)]
    return tuple(x.shape), [offset + sum(each) for each in itertools.product(*steps)]


def test_contiguity():
    for x in layouts():
        for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
            assert spec_of(x).is_contiguous(layout) == x.is_contiguous(memory_format=layout), (x.shape, x.stride())


def test_a_view_exists_exactly_when_torch_has_one():
    draw, outcomes = random.Random(1), set()
    for x in layouts():
        factors = [f for size in x.shape for f in ((2, 2) if size == 4 else (size,))] + [1]
        cuts = sorted(draw.sample(range(len(factors) + 1), 2))
        if draw.random() < 0.3:
            draw.shuffle(factors)
        shape = [math.prod(factors[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(factors)])]
        viewed = spec_of(x).view_or_none(shape)
        outcomes.add(viewed is None)
        if viewed is None:
            with pytest.raises(RuntimeError, match="view size is not compatible"):
                x.view(shape)
        else:
            assert places(viewed) == places(x.view(shape))
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, 1:],
        lambda x: x[..., ::2],
        lambda x: x[:, :0],
        lambda x: x[1:9, ..., 2],
        lambda x: x.mT,
        lambda x: x.permute(2, 0, 1),
        lambda x: x.unsqueeze(-2).expand((2, 2, 3, 5, 4)),
        lambda x: x[0].view((-1, 2)),
    ],
)
def test_views(view):
    x = torch.empty(3, 3, 4)[1:]
    assert places(view(spec_of(x))) == places(view(x))


def test_empty_like_has_torchs_strides():
    for x in layouts(1500):
        assert Plan(CPU, None).empty_like(spec_of(x)).strides == torch.empty_like(x).stride(), (x.shape, x.stride())


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 1), (2, 0, 4, 5), (0, 3, 0, 5)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_empty_has_torchs_strides(shape, layout):
    assert (
        Plan(CPU, None).empty(shape, torch.float32, layout).strides == torch.empty(shape, memory_format=layout).stride()
    )
