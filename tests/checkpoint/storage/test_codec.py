import collections
import enum
import math
import random
import struct

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoint.storage.samples import frozen, save
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.codec import freeze, same_value
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.values import same_bits

KEYS = [
    *(None, True, 0, -7, 2**53, -(7**9000), 0.1, -0.0, 1e308, 5e-324, math.inf, -math.inf, complex(math.inf, -0.0)),
    *("", "dict", "é\n\0😀", "\ud83d" + "\ude00", "x" * 70_000, b"", b"\xff\0", bytes(range(256)) * 2),
    *((1, ("a",)), frozenset({1, "a"}), torch.Size([2, 0]), torch.bfloat16, torch.device("cuda", 1), np.int8(-3)),
]
LEAVES = [
    *KEYS,
    *(math.nan, -math.nan, torch.tensor(math.nan), torch.zeros(0, 2), torch.arange(6).view(2, 3).t()),
    *(torch.ones(2, dtype=torch.complex128), torch.ones(2, requires_grad=True), torch.tensor([True])),
    *(torch.nn.Parameter(torch.ones(2).bfloat16()), torch.nn.Parameter(torch.ones(1), requires_grad=False)),
    *(np.float64(0.1), np.float16(2), np.bool_(True), np.longlong(3), np.str_(""), np.str_("é\0"), np.bytes_(b"a\0")),
    *(np.datetime64("2020-01-02"), np.array(1.5), np.zeros((0, 2)), np.arange(600, dtype=">u4").reshape(20, 30).T),
    *(np.array(["a", "bc"]), torch.nn.BatchNorm1d(2).state_dict(), np.random.RandomState(0).get_state()),
]


def assert_identical(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert same_bits(got, want) and got.requires_grad == want.requires_grad
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    elif isinstance(want, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag)
    elif isinstance(want, dict):
        assert_identical(list(got.items()), list(want.items()))
        assert getattr(got, "_metadata", None) == getattr(want, "_metadata", None)
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_identical(*pair)
    elif isinstance(want, set | frozenset):
        assert {(type(x), x) for x in got} == {(type(x), x) for x in want}
    else:
        assert got == want


def random_value(rng, depth):
    kind = rng.choice([None, list, tuple, set, frozenset, dict, collections.OrderedDict, collections.Counter])
    if kind is None or not depth:
        return rng.choice(LEAVES)
    keys = rng.sample(KEYS, rng.randrange(4))
    if kind in (set, frozenset):
        return kind(keys)
    items = {key: random_value(rng, depth - 1) for key in keys}
    return kind(items if issubclass(kind, dict) else items.values())


def through_a_file(path, value):
    return read_checkpoint(save(path, Contents("", {}, extra=frozen(value)))).extra.read(True)


def test_round_trips(tmp_path):
    values = [LEAVES, *(random_value(random.Random(seed), 4) for seed in range(200))]
    assert_identical(frozen(values).read(True), values)
    loaded = through_a_file(tmp_path, values)
    assert_identical(loaded, values)
    assert same_value(loaded, values)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def test_the_depth_limit(tmp_path):
    assert through_a_file(tmp_path, nested(64)) == nested(64)
    with pytest.raises(CheckpointError, match="more than 64 deep"):
        frozen(nested(65))


def test_refusals_name_the_element():
    cycle, marked = [], collections.OrderedDict()
    cycle.append(cycle)
    marked.note = 1
    for value in [
        *(collections.defaultdict(int), collections.namedtuple("Point", "x")(1), enum.IntEnum("E", "a").a, len),
        *(type("Text", (str,), {})(), torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})), range(2), object()),
        *(torch.eye(2).to_sparse(), torch.ones(1, device="meta"), {torch.ones(1): 1}, {len}, cycle, marked),
        *(np.array([None]), np.zeros(1, dtype=[("a", "i4")]), np.ma.array([1]), torch.empty(1, dtype=torch.bits8)),
    ]:
        with pytest.raises(CheckpointError, match=r"^extra\['a'\]\[1\]"):
            freeze({"a": [0, value]}, "extra", snapshot=False)


def test_freezing_captures_the_moment_and_reads_are_fresh():
    value = {"list": [1], "tensor": torch.zeros(1), "array": np.zeros(1)}
    opaque = frozen(value)
    for changed in (value, opaque.read(True)):
        changed["list"].append(2)
        changed["tensor"] += 1
        changed["array"] += 1
    assert_identical(opaque.read(True), {"list": [1], "tensor": torch.zeros(1), "array": np.zeros(1)})


def test_same_value():
    assert same_value({"a": math.nan, "b": torch.tensor(math.nan)}, {"b": torch.tensor(math.nan), "a": math.nan})
    zero = torch.zeros(1)
    for pair in [(1, 1.0), (1, True), (0.0, -0.0), ([1], (1,)), ([1], [1, 1]), (zero, -zero), (zero, zero.int())]:
        assert not same_value(*pair)


SCHEDULERS = {
    "LambdaLR": [lambda step: 0.5**step],
    "MultiplicativeLR": [lambda step: 0.5],
    "StepLR": [2],
    "MultiStepLR": [[1, 3, 3]],
    "ConstantLR": [],
    "LinearLR": [],
    "ExponentialLR": [0.5],
    "PolynomialLR": [],
    "CosineAnnealingLR": [5],
    "CosineAnnealingWarmRestarts": [2],
    "CyclicLR": [0.1, 1.0],
    "OneCycleLR": [1.0, 10],
    "ReduceLROnPlateau": [],
}


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)], ids=["float", "tensor"])
def test_schedulers_and_grad_scaler(tmp_path, lr):
    def optimizer():
        return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=lr * 1, momentum=0.9)

    def pair(shared):
        return [lr_scheduler.LinearLR(shared), lr_scheduler.MultiStepLR(shared, [3])]

    shared = optimizer()
    owners = [getattr(lr_scheduler, name)(optimizer(), *args) for name, args in SCHEDULERS.items()]
    owners += [lr_scheduler.SequentialLR(shared, pair(shared), [2]), lr_scheduler.ChainedScheduler(pair(optimizer()))]
    owners += [torch.amp.GradScaler("cpu")]
    states = [owner.state_dict() for owner in owners]
    assert_identical(through_a_file(tmp_path, states), states)
