"""Plan attention and its gradients, for any kind of sweep."""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.shared.attention.backward import (
    Axes,
    Sums,
    attention_key_gradient_kernel,
    attention_query_gradient_kernel,
)
from tilewright.kernels.shared.attention.formulas import Bias, Heads, Statistics
from tilewright.kernels.shared.attention.forward import attention_kernel, join_splits_kernel
from tilewright.kernels.shared.attention.sums import Shared, busy_share, deal
from tilewright.kernels.shared.attention.tiles import AttentionTile
from tilewright.kernels.shared.dot import SMALLEST, dot_precision
from tilewright.kernels.shared.random import Dropout, gain_of
from tilewright.kernels.shared.strided import broadcast_strides
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import ALIGNMENT, Descriptor, Spec
from tilewright.runtime.targets import Target

# A split of the keys must pay for joining its result to the others.
_FEWEST_SPLIT_KEYS = 256
# One pass takes five products where two take seven.
_ONE_PASS_PAYS = 5 / 7


class Problem(NamedTuple):
    """`q`, `k` and `v` are (batch, heads, length, width), and `bias` has four axes that broadcast to the scores."""

    q: Any
    k: Any
    v: Any
    bias: Any
    scale: float
    softcap: float | None = None
    seed: Any = None
    dropout_p: float = 0.0

    @classmethod
    def checked(cls, q: Any, k: Any, v: Any, bias: Any, scale: float | None, *rest: Any) -> "Problem":
        """An operator can be called without its wrapper, and a kernel must never read past a tensor."""
        (batch, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
        scores = (batch, heads, queries, keys)
        if (
            k.shape != (batch, *v.shape[1:3], width)
            or len(v) != batch
            or (heads % key_heads if key_heads else heads)
            or not (bias is None or all(size in (1, full) for size, full in zip(bias.shape, scores, strict=True)))
        ):
            shapes = [x.shape for x in (q, k, v, bias) if x is not None]
            raise RuntimeError(f"attention: the shapes {shapes} do not fit each other")
        return cls(q, k, v, bias, 1 / sqrt(max(width, 1)) if scale is None else scale, *rest)

    @property
    def group(self) -> int:
        return self.q.shape[1] // max(self.k.shape[1], 1)

    @property
    def is_scaled_first(self) -> bool:
        """Scaling can wait until the largest score is subtracted, if it is positive and nothing comes between."""
        is_additive = self.bias is not None and self.bias.is_floating_point()
        return is_additive or self.softcap is not None or not self.scale >= torch.finfo(torch.float32).tiny

    def bias_for(self, keys_own: bool) -> Bias | None:
        return None if self.bias is None else as_bias(self.bias, keys_own)


class Route(NamedTuple):
    """Which rows the tiles of one launch visit. The full steps come first, and then the PARTIAL ones.

    `span(sweep, owners, length, PARTIAL, STEPS)` gives a tile's number of steps, and a `route` of the sweep's own.
    `visit(sweep, route, step, owners, length, PARTIAL, STEPS)` gives a step's first row, all its rows, which of them
    exist, and the pairs of an owner and a row that take part. Unless the sweep `gathers`, the rows are adjacent.
    Unless it is `always_biased`, the bias changes nothing in a full step.
    """

    tile: AttentionTile
    sweep: Any
    span: Kernel
    visit: Kernel
    gathers: bool = False
    always_biased: bool = True


class Method(NamedTuple):
    """So many programs share a tile's keys. `in_one_pass`, the queries' kernel finds all gradients."""

    splits: int
    in_one_pass: bool


@TileChoice
def attention_method(target: Target, tiles: int, keys: int) -> Method:
    """A GPU has too many programs to give each its own sums for the keys."""
    workers = target.processors * (1 if target.is_cpu else 2)
    return Method(max(1, min(workers // max(tiles, 1), keys // _FEWEST_SPLIT_KEYS)), target.is_cpu)


def as_bias(x: Spec, keys_own: bool = False) -> Bias:
    batch, head, query, key = broadcast_strides(x, 4)
    return Bias(x, batch, head, key, query) if keys_own else Bias(x, batch, head, query, key)


def with_contiguous_rows(plan: Plan, x: Spec) -> Spec:
    """Rows are read many times, so one copy costs less than reading them an element at a time."""
    return x if x.stride(3) == 1 or x.shape[3] == 1 else plan.contiguous(x)


def prepared(plan: Plan, problem: Problem) -> Problem:
    q, k, v = (with_contiguous_rows(plan, x) for x in problem[:3])
    return problem._replace(q=q, k=k, v=v)


def can_describe(x: Spec) -> bool:
    """Whether the tensor memory accelerator can address it."""
    strides = [stride for stride, size in zip(x.strides[:3], x.shape, strict=False) if size > 1]
    is_aligned = x.is_aligned and all(stride and stride * x.itemsize % ALIGNMENT == 0 for stride in strides)
    return is_aligned and 0 < min(x.shape) and max(x.shape) < 2**31


def attend(plan: Plan, problem: Problem, route: Route, out: Spec, statistics: Statistics) -> None:
    """`problem` is prepared. The statistics are a contiguous (batch, heads, queries)."""
    target, tile, (batch, heads, queries, width) = plan.target, route.tile, out.shape
    tiles = batch * heads * cdiv(queries, tile.m)
    splits = 1 if route.gathers else attention_method(target, tiles, problem.k.shape[2]).splits
    parts, part_statistics = out, statistics
    if splits > 1:
        rows, dtype = (batch, heads, splits * queries), accumulator_dtype(out.dtype)
        parts = plan.empty((*rows, width), dtype)
        part_statistics = Statistics(plan.empty(rows, dtype), plan.empty(rows, dtype))
    plan.launch(
        attention_kernel, (tiles * splits,),
        **_arguments(target, problem, route, False, parts, part_statistics.largest),
        **_described(tile, k_described=(problem.k, tile.k), v_described=(problem.v, tile.v)),
        out_heads=_heads(target, parts), statistics=part_statistics, splits=splits,
    )  # fmt: skip
    if splits > 1:
        plan.launch(
            join_splits_kernel, (batch * heads * cdiv(queries, SMALLEST),),
            part_heads=_heads(target, parts), part_statistics=part_statistics, out_heads=_heads(target, out),
            statistics=statistics, heads=heads, queries=queries, splits=splits, scale=problem.scale,
            SCALED=problem.is_scaled_first, INDEX=index_type(parts, out), BLOCK_M=SMALLEST, BLOCK_V=tile.v,
        )  # fmt: skip


def differentiate(
    plan: Plan, problem: Problem, route_for: Callable[[bool], Route], grad: Spec, results: tuple[Spec, Spec, Spec],
    grads: tuple[Spec, Spec, Spec, Spec | None],
) -> None:  # fmt: skip
    """`route_for(keys_own)` plans a route. `grads` are dense: those of q, k and v, and the bias's if it is wanted."""
    target, (q, k, v, *_), (dq, dk, dv, dbias) = plan.target, problem, grads
    if dbias is not None and (dbias.shape[3] <= 1 or not grad.numel()):
        # Softmax ignores what is added to a whole row.
        plan.fill(dbias, 0)
        dbias = None
    if not grad.numel() or not k.shape[2]:
        for each in (dq, dk, dv):
            plan.fill(each, 0)
        return
    grad, out = with_contiguous_rows(plan, grad), with_contiguous_rows(plan, results[0])
    statistics, route = Statistics(*map(plan.contiguous, results[1:])), route_for(False)
    counts = Axes(len(q), k.shape[1], problem.group, cdiv(q.shape[2], route.tile.m))
    shared, parts = _share_out(target, problem, route, counts, dk, dv, dbias)
    if "dk_sums" not in shared:
        statistics = statistics._replace(delta=plan.empty_like(statistics.largest))
    started = {name: each.start(plan, parts) for name, each in shared.items()}
    sums = {
        name: Sums(as_bias(copies[0]) if name == "bias_sums" else _heads(target, copies[0]), strides)
        for name, (copies, strides) in started.items()
    }
    plan.launch(
        attention_query_gradient_kernel, (prod(parts),),
        **_arguments(target, problem, route, False, grad, out, dq, *(copies for copies, _ in started.values())),
        **_described(route.tile, k_described=(k, route.tile.k), v_described=(v, route.tile.v)),
        **dict.fromkeys(("dk_sums", "dv_sums", "bias_sums")) | sums,
        out_heads=_heads(target, out), grad_heads=_heads(target, grad), dq_heads=_heads(target, dq),
        statistics=statistics, parts=parts, samples=len(q), SUMS_QUERIES=dbias is not None and dbias.shape[2] == 1,
        # In 16 bits the weights' own rounding is as large, and a GPU has no registers to spare.
        CORRECTS=q.dtype == torch.float32 and "dk_sums" not in shared,
    )  # fmt: skip
    for name, (copies, _) in started.items():
        shared[name].finish(plan, copies)
    if "dk_sums" not in shared:
        route = route_for(True)
        if not (target.is_cpu or route.gathers):
            problem = problem._replace(bias=_by_keys(plan, problem.bias))
        plan.launch(
            attention_key_gradient_kernel, (len(k) * k.shape[1] * cdiv(k.shape[2], route.tile.m),),
            **_arguments(target, problem, route, True, grad, dk, dv),
            **_described(route.tile, q_described=(q, route.tile.k), grad_described=(grad, route.tile.v)),
            grad_heads=_heads(target, grad), dk_heads=_heads(target, dk), dv_heads=_heads(target, dv),
            statistics=statistics,
        )  # fmt: skip


def _by_keys(plan: Plan, bias: Spec | None) -> Spec | None:
    """A GPU copies a tile of 16-bit terms ahead only along its rows, and the keys' kernel has a row for each key."""
    if bias is None or bias.itemsize != 2 or 0 in broadcast_strides(bias, 4)[2:]:
        return bias
    distinct = bias.as_strided(
        [size if stride else 1 for size, stride in zip(bias.shape, bias.strides, strict=True)], bias.strides
    )
    return plan.contiguous(distinct.mT).mT


def _share_out(
    target: Target, problem: Problem, route: Route, counts: Axes, dk: Spec, dv: Spec, dbias: Spec | None
) -> tuple[dict[str, Shared], Axes]:
    """The sums that the queries' kernel keeps, by its names for them, and the parts of its grid."""
    shared, workers = {}, target.processors * (1 if target.is_cpu else 2)
    if dbias is not None:
        sizes = zip(Axes._fields, (dbias.shape[0], dbias.shape[1], dbias.shape[1], dbias.shape[2]), strict=True)
        shared["bias_sums"] = Shared(dbias, [axis for axis, size in sizes if size == 1])
    if not route.gathers and dk.numel() and attention_method(target, prod(counts), problem.k.shape[2]).in_one_pass:
        together = shared | {"dk_sums": Shared(dk, ("member", "tile")), "dv_sums": Shared(dv, ("member", "tile"))}
        parts = deal(counts, list(together.values()), workers)
        if busy_share(counts, parts, workers) >= _ONE_PASS_PAYS * busy_share(counts, counts, workers):
            return together, parts
    return shared, deal(counts, list(shared.values()), workers)


def _heads(target: Target, x: Spec) -> Heads:
    sizes = x.stride(0), x.stride(1), x.stride(2), x.shape[3]
    multiples = multiples_of_8(target, *sizes)
    return Heads(x, *sizes, tl.constexpr(8 if multiples and all(multiples) else 1))


def _described(tile: AttentionTile, **operands: tuple[Spec, int]) -> dict[str, Descriptor | None]:
    """Each operand comes with the width of its tile."""
    if not tile.described or not all(can_describe(x) for x, _ in operands.values()):
        return dict.fromkeys(operands)
    # The stride of an axis of one element may be anything, but a descriptor's must be aligned.
    return {
        name: Descriptor(
            x,
            x.shape,
            [*(stride if size > 1 else ALIGNMENT for size, stride in zip(x.shape[:3], x.strides, strict=False)), 1],
            (1, 1, tile.n, width),
        )
        for name, (x, width) in operands.items()
    }


def _arguments(target: Target, problem: Problem, route: Route, keys_own: bool, *others: Spec) -> dict[str, Any]:
    """Those that all three kernels take. `others` are the launch's further tensors."""
    q, k, v, bias, scale, softcap, seed, dropout_p = problem
    indexed = [each for each in route.sweep if isinstance(each, Spec)]
    # A GPU copies a bias ahead only if the kernel shows that a mask never ends within a wide load.
    is_whole = bias is not None and not target.is_cpu and q.shape[2] % 16 == k.shape[2] % 16 == 0
    return dict(
        q_heads=_heads(target, q), k_heads=_heads(target, k), v_heads=_heads(target, v),
        bias=problem.bias_for(keys_own), dropout=None if seed is None else Dropout.of(seed, dropout_p),
        heads=q.shape[1], group=problem.group, queries=q.shape[2], keys=k.shape[2],
        scale=scale, softcap=softcap or 1.0, gain=gain_of(dropout_p), UNIT=16 if is_whole else 1,
        sweep=route.sweep, SPAN=route.span, VISIT=route.visit, GATHERS=route.gathers, ALWAYS_BIASED=route.always_biased,
        CAPS=softcap is not None, SCALED=problem.is_scaled_first, PRECISION=dot_precision(target, q.dtype, "matmul"),
        INDEX=index_type(q, k, v, bias, *indexed, *others), **route.tile.options(target, q.dtype),
    )  # fmt: skip
