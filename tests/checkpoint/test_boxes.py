import random

import torch

from tilewright.checkpoint.boxes import Box, tile_exactly


def test_tiling_agrees_with_counting():
    draw, verdicts = random.Random(0), set()
    for _ in range(1500):
        shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(1, 4)))
        boxes = [Box.whole(shape)]
        for _ in range(draw.randint(0, 6)):
            box, axis = boxes.pop(draw.randrange(len(boxes))), draw.randrange(len(shape))
            cut, start = draw.randint(0, box.size[axis]), box.start[axis]
            boxes += [box.along(axis, start, cut), box.along(axis, start + cut, box.size[axis] - cut)]
        if draw.random() < 0.6:
            box, axis = boxes.pop(), draw.randrange(len(shape))
            boxes.append(box.along(axis, draw.randint(0, shape[axis]), box.size[axis]))
        counts, expected = torch.zeros(2, *[8] * len(shape))
        Box.whole(shape).of(expected).fill_(1)
        for box in boxes:
            box.of(counts).add_(1)
        verdicts.add(verdict := tile_exactly(boxes, shape))
        assert verdict == torch.equal(counts, expected), (shape, boxes)
    assert verdicts == {True, False}
