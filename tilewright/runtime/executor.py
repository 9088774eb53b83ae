"""The one path of a call: find the plan for its arguments, or have the planner make one, and run it."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import LaunchError
from tilewright.runtime import settings, torch_private
from tilewright.runtime.arguments import address_of, rebuilt
from tilewright.runtime.binding import BoundPlan, bind
from tilewright.runtime.cpu import support
from tilewright.runtime.launch import one_device
from tilewright.runtime.plan import FakePlan, Plan
from tilewright.runtime.spec import ALIGNMENT, SHORTEST_VARYING, Buffer, Length, Scalar, Spec, span

# For each planner. The oldest plan makes room for a new one.
MOST_PLANS = 1024


class planned:
    """Decorates `planner(plan, *arguments)`, and gives a function of the arguments, with tensors for its specs.

    Arguments are positional: tensors, numbers, strings, None, tuples or lists of these, and objects that never change,
    such as dtypes and kernels. The numbers in a parameter that is annotated `Scalar` are not part of the plan's key.
    Of a tensor in one that is annotated `Varying`, the first size is part of it only roughly: see `Length`.

    The planner returns its results: None, a tensor that it allocated, or a tuple of either. That of an operator yields
    them instead, before it asks for the target or adds a step, because `fake` runs it only that far.
    """

    def __init__(self, planner: Callable[..., Any]) -> None:
        self.planner = planner
        self.plans: OrderedDict[bytes, BoundPlan] = OrderedDict()
        self.execute: Callable[..., Any] = self._load_and_execute

    def __call__(self, *arguments: Any) -> Any:
        return self.execute(*arguments)

    def fake(self, *arguments: Any) -> Any:
        tensors: list[Tensor] = []
        rebuilt(arguments, lambda each: tensors.append(each) if isinstance(each, Tensor) else None)
        return next(self.planner(FakePlan(tensors[0]), *arguments)) if tensors else None

    def _load_and_execute(self, *arguments: Any) -> Any:
        """Importing the package compiles nothing, so the executor is built on a first call."""
        parameters = list(inspect.signature(self.planner).parameters.values())[1:]
        self._scalars, self._varying = (
            sum(1 << i for i, each in enumerate(parameters) if name in str(each.annotation))
            for name in ("Scalar", "Varying")
        )
        self.execute = _executor()((self.plans, self._make_plan, self._scalars, self._varying))
        return self.execute(*arguments)

    def _make_plan(self, key: bytes, used: settings.Settings, arguments: tuple[Any, ...]) -> BoundPlan:
        values: list[Spec | Scalar] = []
        lengths: dict[int, Length] = {}
        described = []
        for position, argument in enumerate(arguments):
            is_scalar, varies = self._scalars >> position & 1, self._varying >> position & 1
            describe = functools.partial(_describe, values, bool(is_scalar), lengths if varies else None)
            described.append(rebuilt(argument, describe))
        device = one_device([next((each.device for each in values if isinstance(each, Spec)), torch.device("cpu"))])
        plan = Plan(device, used.target_for(device))
        results = self.planner(plan, *described)
        if isinstance(results, Iterator):
            (results,) = results
        bound = bind(plan, results, len(values), used, named=(used, described))
        # Tile choices read the settings for themselves, and another thread may have changed them.
        if settings.current is used:
            self.plans[key] = bound
            if len(self.plans) > MOST_PLANS:
                self.plans.popitem(last=False)
        return bound


def _describe(values: list[Spec | Scalar], is_scalar: bool, lengths: dict[int, Length] | None, argument: Any) -> Any:
    """Numbers the values in the order in which executor.c meets them. Only a tensor that may vary gets `lengths`."""
    if isinstance(argument, Tensor):
        shape, strides, number, exact = tuple(argument.shape), argument.stride(), len(values), []
        if lengths is not None and shape and shape[0] >= SHORTEST_VARYING:
            length = lengths.setdefault(shape[0], Length(shape[0]))
            shape, exact = (length, *shape[1:]), [Scalar(number + 1, int), Scalar(number + 2, int)]
            length.multiples[1], length.multiples[math.prod(shape[1:])] = exact
        nbytes, is_aligned = span(shape, strides) * argument.itemsize, argument.data_ptr() % ALIGNMENT == 0
        buffer = Buffer(argument.device, nbytes, is_aligned, is_argument=True, number=number)
        values += [spec := Spec(buffer, argument.dtype, shape, strides), *exact]
        return spec
    if is_scalar and type(argument) in (int, float):
        values.append(scalar := Scalar(len(values), type(argument)))
        return scalar
    if type(argument).__hash__ is None:
        raise LaunchError(f"A plan cannot depend on a {type(argument).__name__}, which may change")
    return argument


def _check_tensor(tensor: Tensor) -> None:
    """Words what is wrong with a tensor that the executor doubts, if anything is."""
    address_of(tensor)
    one_device([tensor.device])


@functools.cache
def _executor() -> Callable[..., Any]:
    """Makes the C function of one planner."""
    start = support.address_of(support.load("executor", "-DLANES=4"), "start_executor")
    world = (
        Tensor,
        Tensor.__dlpack_c_exchange_api__,
        vars(settings),
        torch.get_num_threads,
        torch_private.is_deterministic,
        settings.tf32_flags,
        _check_tensor,
    )
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return signature(start)(world, ctypes.cast(support.grid_runner(), ctypes.c_void_p))
