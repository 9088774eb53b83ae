"""What to tune: benchmark cases, and cases made from the user's own shapes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.cases.case import Case
from tilewright.cases.catalog import benchmarks
from tilewright.cases.families.conv import CONV
from tilewright.cases.families.gemm import BMM, MATMUL
from tilewright.cases.families.linear import LINEAR
from tilewright.cases.maker import NHWC
from tilewright.cases.workload import BenchError

DEFAULT_PATTERNS = (
    "gemm-1024-n?",
    "linear-gelu-fwd",
    "conv-resnet-64-fwdbwd",
    "conv-depthwise-fwdbwd",
    "elementwise-gelu-fwdbwd",
    "elementwise-bias-gelu-fwdbwd",
    "softmax-1024-fwdbwd",
    "loss-cross-entropy-1000-fwdbwd",
    "pool-max-3x3-fwdbwd",
    "pool-global-fwdbwd",
    "optim-sgd-large",
    "optim-adamw-large",
)
_SIZE = r"\s*[0-9]{1,9}\s*"
_CONV_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_CONV_EXAMPLE = "16x64x56x56,out=128,kernel=3,padding=1"


def cases_to_tune(
    patterns: Sequence[str], matmuls: Sequence[str] = (), linears: Sequence[str] = (), convs: Sequence[str] = ()
) -> list[Case]:
    """The default set, if nothing at all is asked for."""
    own = [case for text in matmuls for case in _matmul_cases(text)]
    own += [*map(_linear_case, linears), *map(_conv_case, convs)]
    named = benchmarks(patterns or DEFAULT_PATTERNS) if patterns or not own else []
    return list({case.name: case for case in own + named}.values())


def _sizes(text: str, counts: Sequence[int], complaint: str) -> tuple[int, ...]:
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", text)
    if len(parts) not in counts or not all(re.fullmatch(_SIZE, part) and int(part) for part in parts):
        raise BenchError(complaint)
    return tuple(map(int, parts))


def _spelled(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _matmul_cases(text: str) -> list[Case]:
    """Layouts share a tuned tile, so it is timed on the two commonest."""
    sizes = _sizes(text, (3, 4), f"--matmul takes positive sizes MxNxK or BxMxNxK, such as 512x768x64, not {text!r}")
    *batch, m, n, k = sizes
    product = BMM if batch else MATMUL
    return [product.benchmark(f"matmul-{_spelled(sizes)}-{layout}", layout, m, n, k, *batch) for layout in ("nn", "nt")]


def _linear_case(text: str) -> Case:
    sizes = _sizes(text, (3,), f"--linear takes positive sizes ROWSxINxOUT, such as 512x768x3072, not {text!r}")
    return LINEAR.benchmark(f"linear-{_spelled(sizes)}", *sizes, derivatives=1)


def _conv_case(text: str) -> Case:
    shape, *settings = text.split(",")
    image = _sizes(shape, (4,), f"--conv starts with positive sizes NxCxHxW, as in {_CONV_EXAMPLE}, not {text!r}")
    given = _conv_settings(settings, text)
    options = _CONV_DEFAULTS | given
    outputs, kernel = options.pop("out"), options.pop("kernel")
    if image[1] % options["groups"] or outputs % options["groups"]:
        raise BenchError(f"--conv {text!r}: groups must divide both the input and the output channels")
    if options["dilation"] * (kernel - 1) >= min(image[2:]) + 2 * options["padding"]:
        raise BenchError(f"--conv {text!r}: the kernel is larger than the padded image")
    filters = (outputs, image[1] // options["groups"], kernel, kernel)
    name = ",".join([f"conv-{_spelled(image)}", *(f"{name}={value}" for name, value in given.items())])
    return CONV.using(**options).benchmark(name, image, filters, NHWC, False, derivatives=1)


def _conv_settings(settings: Sequence[str], text: str) -> dict[str, int]:
    known, given = ("out", "kernel", *_CONV_DEFAULTS), {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.lower().partition("="))
        if name not in known:
            raise BenchError(f"--conv {text!r}: {setting!r} does not set one of {', '.join(known)}")
        if name in given:
            raise BenchError(f"--conv {text!r}: {name} is given twice")
        least = 0 if name == "padding" else 1
        if not re.fullmatch(_SIZE, value) or int(value) < least:
            raise BenchError(f"--conv {text!r}: {name} must be one whole number, {least} or more")
        given[name] = int(value)
    if not {"out", "kernel"} <= given.keys():
        raise BenchError(f"--conv {text!r} needs out and kernel, as in {_CONV_EXAMPLE}")
    return given
