"""Random chains of rules, against the same chain done with torch."""

import random

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.support import assert_identical, module_of, saved, take_steps
from tilewright.checkpoint import FlexCheckpoint
from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.planning.weights import plan_conversion
from tilewright.checkpoint.rules.parsing import parse_rules
from tilewright.checkpoint.values import Held, Patchwork


def random_shape(draw, count):
    shape = [1] * draw.randint(1, 4)
    for prime in (2, 3, 5, 7, 11, 13):
        while count % prime == 0:
            shape[draw.randrange(len(shape))] *= prime
            count //= prime
    return [shape[0] * count, *shape[1:]]


def random_rule(draw, pool, new):
    """A rule, its sources, and a function that gives its targets."""
    key = draw.choice(sorted(pool))
    shape, kind = pool[key].shape, draw.choice("permute reshape split merge merge stack unstack".split())
    axis = draw.randrange(len(shape)) if shape else 0
    twins = [each for each in sorted(pool) if pool[each].shape == shape and each != key]
    if kind == "permute" and shape:
        order = draw.sample(range(len(shape)), len(shape))
        return f"{key} -> {new}, permute={order}", [key], lambda x: {new: x.permute(order)}
    if kind == "split" and shape and shape[axis] > 1:
        rounds = draw.choice([n for n in (1, 2, 3) if shape[axis] % n == 0 and shape[axis] > n])
        cut = draw.randint(1, shape[axis] // rounds - 1)

        def split(x):
            halves = zip(*(each.tensor_split([cut], axis) for each in x.chunk(rounds, axis)), strict=True)
            return {f"{new}{name}": torch.cat(half, axis) for name, half in zip("ab", halves, strict=True)}

        options = f"axis={axis}, sizes={[cut * rounds, shape[axis] - cut * rounds]}, interleave={rounds}"
        return f"{key} -> {new}a, {new}b, {options}", [key], split
    if kind == "merge" and shape and twins:
        rule = f"{key}, {twins[0]} -> {new}, axis={axis - len(shape)}"
        return rule, [key, twins[0]], lambda *parts: {new: torch.cat(parts, axis)}
    if kind == "stack" and twins:
        rule = f"{key} -> t.0\n{twins[0]} -> t.1\nt.* -> {new}, stack={axis}"
        return rule, [key, twins[0]], lambda *parts: {new: torch.stack(parts, axis)}
    if kind == "unstack" and shape and shape[axis] <= 3:
        rule = f"{key} -> {new}.*, stack={axis}"
        return rule, [key], lambda x: {f"{new}.{n}": each for n, each in enumerate(x.unbind(axis))}
    target = random_shape(draw, shape.numel())
    return f"{key} -> {new}, reshape={target}", [key], lambda x: {new: x.reshape(target)}


def random_chain(seed):
    """Stored weights, rules, and a function that does what the rules do."""
    draw, steps = random.Random(seed), []
    shape = random_shape(draw, draw.choice([12, 36, 60]))
    stored = {name: torch.randn(shape) for name in "xyz"}

    def convert(tensors):
        pool = dict(tensors)
        for _, sources, make in steps:
            pool |= make(*map(pool.pop, sources))
        return pool

    for number in range(draw.randint(1, 8)):
        steps.append(random_rule(draw, convert(stored), f"k{number}"))
    return stored, "\n".join(rule for rule, _, _ in steps), convert


def random_box(draw, shape):
    starts = [draw.randrange(n) for n in shape]
    return Box(tuple(starts), tuple(draw.randint(1, n - start) for n, start in zip(shape, starts, strict=True)))


def sharded(draw, tensor):
    boxes = [Box.whole(tensor.shape)]
    for _ in range(draw.randint(0, 5)):
        box, axis = boxes.pop(draw.randrange(len(boxes))), draw.randrange(tensor.ndim)
        cut, start = draw.randint(0, box.size[axis]), box.start[axis]
        boxes += [box.along(axis, start, cut), box.along(axis, start + cut, box.size[axis] - cut)]
    return Patchwork.of_shards(tensor.shape, tensor.dtype, [(box.start, Held(box.of(tensor))) for box in boxes])


def test_any_slice_of_any_sharding_reads_right_through_rules():
    for seed in range(400):
        stored, rules, convert = random_chain(seed)
        draw = random.Random(seed)
        planned = plan_conversion({key: sharded(draw, value) for key, value in stored.items()}, parse_rules(rules))
        expected = convert(stored)
        assert (planned.plan.problems, planned.values.keys()) == ([], expected.keys()), rules
        for key, tensor in expected.items():
            for box in (Box.whole(tensor.shape), random_box(draw, tensor.shape), random_box(draw, tensor.shape)):
                assert torch.equal(planned.values[key].read(box), box.of(tensor)), (rules, key, box)


@pytest.mark.parametrize("seed", range(30))
def test_state_follows_and_export_undoes_any_rules(tmp_path, seed):
    stored, rules, convert = random_chain(seed)
    source = module_of(stored)
    source_optimizer = take_steps(torch.optim.AdamW(source.parameters()))
    checkpoint = saved(tmp_path, source, source_optimizer)
    model = module_of(convert(stored))
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint.load(model, optimizer, rules=rules)
    assert_identical(model.state_dict(), convert(source.state_dict()))
    moments, source_moments = (
        {key: each.state[param]["exp_avg"] for key, param in module.named_parameters()}
        for module, each in ((model, optimizer), (source, source_optimizer))
    )
    assert_identical(moments, convert(source_moments))

    changed = {key: torch.randn_like(value) for key, value in stored.items()}
    file = FlexCheckpoint(tmp_path / "back.safetensors").export(convert(changed), rules=rules, like=checkpoint)
    assert_identical(load_file(file), changed)
