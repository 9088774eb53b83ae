"""The options of a rule, and the kind of rule that they make of its names."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.arithmetic import parse_integer
from tilewright.checkpoint.rules.patterns import Pattern, excerpt
from tilewright.checkpoint.rules.rule import Kind, Options
from tilewright.common.dtypes import dtype_name

FLAGS = ("copy", "fused_qkv", "column_major")

_DTYPES = {name: dtype_name(value) for name, value in vars(torch).items() if type(value) is torch.dtype}
_DTYPES |= {"bf16": "bfloat16"}
_DTYPES |= {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
_OTHER_NAMES = {"dim": "axis", "cast": "dtype", "view": "reshape", "shape": "reshape", "transpose": "permute"}


def _positive(text: str) -> int:
    if (number := parse_integer(text)) < 1:
        raise CheckpointError(f"must be at least 1, not {number}")
    return number


def _integers(text: str) -> tuple[int, ...]:
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1].strip().removesuffix(",")
    return tuple(parse_integer(item.strip()) for item in text.split(",")) if text else ()


def _sizes(text: str) -> tuple[int, ...]:
    sizes = _integers(text)
    if any(size < 0 for size in sizes):
        raise CheckpointError("a size cannot be negative")
    return sizes


def _permutation(text: str) -> tuple[int, ...]:
    axes = _integers(text)
    if sorted(axis + len(axes) if axis < 0 else axis for axis in axes) != list(range(len(axes))):
        raise CheckpointError(f"must name each axis from 0 to {len(axes) - 1} once")
    return axes


def _shape(text: str) -> tuple[int, ...]:
    shape = _integers(text)
    if [size for size in shape if size < 0] not in ([], [-1]):
        raise CheckpointError("one size may be -1, and no other may be negative")
    if -1 in shape and 0 in shape:
        raise CheckpointError("-1 could be any size beside a 0")
    return shape


def _dtype(text: str) -> str:
    name = text.strip("\"'").lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise CheckpointError(f"{excerpt(text)!r} is no dtype{_did_you_mean(name, sorted(set(_DTYPES.values())))}")
    return _DTYPES[name]


_READERS: dict[str, Callable[[str], object]] = {
    "axis": parse_integer,
    "sizes": _sizes,
    "interleave": _positive,
    "num_heads": _positive,
    "num_kv_heads": _positive,
    "stack": parse_integer,
    "permute": _permutation,
    "reshape": _shape,
    "dtype": _dtype,
    "resize": parse_integer,
}
_PER_TENSOR = {"column_major", "permute", "reshape", "dtype"}
_FUSION = {"axis", "interleave", "fused_qkv", "num_heads", "num_kv_heads", *_PER_TENSOR}
_ALLOWED = {
    Kind.RENAME: ("a rule with one name on each side", {"resize", "sizes", *_PER_TENSOR}),
    Kind.MERGE: ("a merge", _FUSION),
    Kind.SPLIT: ("a split", {"sizes", *_FUSION}),
    Kind.STACK: ("a stack", {"stack", *_PER_TENSOR}),
    Kind.UNSTACK: ("an unstack", {"stack", *_PER_TENSOR}),
    Kind.COPY: ("a copy", {"copy", *_PER_TENSOR}),
    Kind.DROP: ("a drop", set()),
    Kind.KEEP: ("a rule that keeps the model's values", set()),
}


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower()[:40], list(known), n=1)
    return f"; did you mean {_OTHER_NAMES.get(close[0], close[0])!r}?" if close else ""


def read_options(items: Iterable[str]) -> dict[str, Any]:
    """The value of each option by its name; True for a flag."""
    given: dict[str, Any] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if name in given:
            raise CheckpointError(f"{name} is given twice")
        if name in FLAGS:
            if equals:
                raise CheckpointError(f"{name} takes no value")
            given[name] = True
        elif name not in _READERS:
            advice = _did_you_mean(name, [*_READERS, *FLAGS, *_OTHER_NAMES])
            advice = advice or f"; the options, which follow the names, are {', '.join([*_READERS, *FLAGS])}"
            raise CheckpointError(f"unknown option {excerpt(name)!r}{advice}")
        elif not value:
            raise CheckpointError(f"{name} needs a value after =")
        else:
            try:
                given[name] = _READERS[name](value)
            except CheckpointError as error:
                raise CheckpointError(f"{name}: {error}") from None
    return given


def kind_of(sources: tuple[Pattern, ...], targets: tuple[Pattern, ...], given: dict[str, Any]) -> Kind:
    if not sources or not targets:
        return Kind.DROP if sources else Kind.KEEP
    if len(sources) == len(targets) == 1:
        if "stack" not in given:
            return Kind.RENAME
        return Kind.STACK if len(sources[0].wildcards) > len(targets[0].wildcards) else Kind.UNSTACK
    if "stack" in given:
        raise CheckpointError("stack= needs one name on each side")
    joins = "axis" in given or "fused_qkv" in given
    if len(targets) == 1:
        if joins:
            return Kind.MERGE
        raise CheckpointError("several names to one is a merge, which needs axis= or fused_qkv")
    if len(sources) == 1 and (joins or "copy" in given):
        return Kind.COPY if "copy" in given else Kind.SPLIT
    advice = _did_you_mean(targets[-1].text, FLAGS)  # a misspelt flag reads as one more name
    if len(sources) == 1:
        raise CheckpointError(f"one name to several needs axis= or fused_qkv to split, or copy{advice}")
    raise CheckpointError(f"only one side may have several names: use two rules and a temporary name{advice}")


def options_for(kind: Kind, parts: int, given: dict[str, Any]) -> Options:
    """`parts` is the number of names on the longer side."""
    description, allowed = _ALLOWED[kind]
    if idle := [name for name in given if name not in allowed]:
        raise CheckpointError(f"{' and '.join(idle)} cannot be used in {description}")
    if "sizes" in given:
        if kind is Kind.RENAME and ("resize" not in given or len(given["sizes"]) != 1):
            raise CheckpointError("sizes= goes with a split, or is a single number beside resize=")
        if len(given["sizes"]) != parts:
            raise CheckpointError(f"sizes= needs a number for each of the {parts} targets, not {len(given['sizes'])}")
    fields = {name: value for name, value in given.items() if name not in (*FLAGS, "num_heads", "num_kv_heads")}
    return Options(heads=_heads(parts, given), column_major="column_major" in given, **fields)


def _heads(parts: int, given: dict[str, Any]) -> tuple[int, int] | None:
    if "fused_qkv" not in given:
        if "num_heads" in given or "num_kv_heads" in given:
            raise CheckpointError("num_heads= and num_kv_heads= need fused_qkv")
        return None
    if parts != 3:
        raise CheckpointError(f"fused_qkv needs exactly three names, for Q, K and V, not {parts}")
    if "interleave" in given:
        raise CheckpointError("interleave cannot be used with fused_qkv, which already interleaves by KV head")
    if "num_heads" not in given:
        raise CheckpointError("fused_qkv needs num_heads=")
    heads = given["num_heads"]
    kv_heads = given.get("num_kv_heads", heads)
    if heads % kv_heads:
        raise CheckpointError(f"num_heads={heads} is not divisible by num_kv_heads={kv_heads}")
    return heads, kv_heads
