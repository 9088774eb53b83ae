import copy

import pytest
import torch
from torch import nn

from tilewright.checkpoint import CheckpointError, FlexCheckpoint


def tensors(**shapes):
    """Random tensors. A double underscore in a name is a dot."""
    return {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}


def module_of(weights):
    """A module whose parameters are copies of `weights`, under the same keys."""
    root = nn.Module()
    for key, tensor in weights.items():
        *parents, name = key.split(".")
        owner = root
        for parent in parents:
            if parent not in owner._modules:
                owner.add_module(parent, nn.Module())
            owner = owner._modules[parent]
        owner.register_parameter(name, nn.Parameter(tensor.clone()))
    return root


def saved(path, *arguments, **options):
    checkpoint = FlexCheckpoint(path / "checkpoint")
    checkpoint.save(*arguments, **options)
    return checkpoint


def take_steps(optimizer, count=2):
    for _ in range(count):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


def assert_identical(actual, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


def refused(checkpoint, model, optimizer=None, **options):
    """The message of a load that must fail, and leave everything as it was."""

    def everything():
        watched = [each.state_dict() for each in (optimizer, *options.get("state", {}).values()) if each is not None]
        return [model.state_dict() if isinstance(model, nn.Module) else model, watched, torch.get_rng_state()]

    before = copy.deepcopy(everything())
    with pytest.raises(CheckpointError) as caught:
        checkpoint.load(model, optimizer, **options)
    assert_identical(everything(), before)
    return str(caught.value)


def flip_byte(file, position=-1):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
