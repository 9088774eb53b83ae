"""Repeat a function's allocations and launches without running its Python, which takes longer than a small kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from tilewright.runtime import overrides
from tilewright.runtime.arguments import address_of
from tilewright.runtime.cpu import recording
from tilewright.runtime.pages import HUGE_PAGE, in_huge_pages

# Recording is slow, and sizes that keep changing would never repay it.
CALLS_BEFORE_RECORDING = 2
_MOST_KINDS = 512
_NEVER = object()


def _filled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """In deterministic mode torch fills new tensors, which its faster allocator does not."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


class _Script:
    """What one kind of call does. Tensors are numbered as in a recording."""

    def __init__(self, watched: recording.Recording, inputs: Sequence[int], results: Any) -> None:
        read = {number for launch in watched.launches for _, number, _ in launch.pointers}
        allocated = watched.tensors[len(inputs) :]
        self._inputs = [position if number in read else None for number, position in enumerate(inputs)]
        self._allocations = [(tuple(each.shape), each.stride(), each.dtype) for each in allocated]
        self._large = [number for number, each in enumerate(allocated) if each.nbytes >= HUGE_PAGE]
        self._launches = watched.launches
        self._results = results

    def play(self, args: Sequence[Any]) -> Any:
        """None if a kernel failed."""
        allocate = _filled if _get_deterministic_algorithms() else _empty_strided_cpu
        made = [allocate(*allocation) for allocation in self._allocations]
        for number in self._large:
            in_huge_pages(made[number])
        addresses = [0 if position is None else address_of(args[position]) for position in self._inputs]
        addresses += map(Tensor.data_ptr, made)
        for kernel, recorded, pointers in self._launches:
            words = recorded.copy()
            for position, number, offset in pointers:
                words[position] = addresses[number] + offset
            if kernel.run_grid(kernel.pack(*words)):
                return None
        if type(results := self._results) is int:
            return made[results]
        return tuple([None if number is None else made[number] for number in results])


class Replays:
    """Stands in for `function`, which must write only to tensors that it allocates.

    Its arguments are hashable, but for plain tensors at the positions `tensors`, and for those that `frozen` converts.
    """

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[int], frozen: Sequence[tuple[int, Callable[[Any], Any]]]
    ) -> None:
        self._function, self._tensors, self._frozen = function, tensors, frozen
        # A script, or the number of calls so far.
        self._known: dict[tuple[Any, ...], Any] = {}

    def call(self, *args: Any) -> Any:
        parts = [*args, overrides.epoch, torch.get_num_threads()]
        for position in self._tensors:
            if not (tensor := args[position]).is_cpu:
                return self._function(*args)
            parts[position] = (tensor.shape, tensor.stride(), tensor.dtype)
        for position, freeze in self._frozen:
            parts[position] = freeze(args[position])
        known = self._known.get(key := tuple(parts), 0)
        if type(known) is _Script:
            # Only the function knows what a failure means.
            return self._function(*args) if (results := known.play(args)) is None else results
        if known is _NEVER or recording.in_progress:
            return self._function(*args)
        if len(self._known) >= _MOST_KINDS:
            self._known.clear()
        if known < CALLS_BEFORE_RECORDING:
            self._known[key] = known + 1
            return self._function(*args)
        return self._record(key, args)

    def _record(self, key: tuple[Any, ...], args: Sequence[Any]) -> Any:
        watched = recording.Recording([args[position] for position in self._tensors])
        if watched.inputs_share_memory:
            return self._function(*args)
        returned = watched.watch(self._function, *args)
        numbers = {id(tensor): number for number, tensor in enumerate(watched.tensors[len(self._tensors) :])}
        results = returned if type(returned) is tuple else (returned,)
        if (
            watched.is_spoilt
            or returned is None
            or any(id(each) not in numbers for each in results if each is not None)
        ):
            self._known[key] = _NEVER
        else:
            found = [numbers.get(id(result)) for result in results]
            self._known[key] = _Script(watched, self._tensors, found if results is returned else found[0])
        return returned
