"""The model's weights under the keys of the original, with those that only the model has."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.exporting.exported import Exported, differ, is_buffer
from tilewright.checkpoint.exporting.original import Original
from tilewright.checkpoint.exporting.transformers_model import Blueprint
from tilewright.checkpoint.live import LiveModel, is_plain_entry
from tilewright.checkpoint.planning.inverse import invert
from tilewright.checkpoint.planning.pointwise import is_reordered, marks_among
from tilewright.checkpoint.planning.rewriting import origins_of, unwrapped
from tilewright.checkpoint.planning.transforms import Cast, Source, Step, sources_of
from tilewright.checkpoint.planning.weights import WeightsPlan
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.tables.capturing import TableCapture
from tilewright.checkpoint.tables.comparing import table_difference
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.tensors import check_dense
from tilewright.checkpoint.values import Held, Values, slabs
from tilewright.common.tensors import is_distributed


class ModelWeights:
    """`keys` are those to export. `loaded` are the ones that come from the original, each with its steps."""

    def __init__(self, model: LiveModel, original: Original, plan: WeightsPlan, dtype: torch.dtype | None) -> None:
        self._model, self._stored, self._dtype = model, original.contents.weights, dtype
        self._tables = _exported_tables(model, plan, dtype)
        planned = {key: value for key, value in plan.values.items() if key not in model.tables}
        for mark, weight in marks_among(planned).items():
            # The file must not claim our order for a weight that keeps the original's, or goes back into it.
            step = planned.get(weight)
            if not isinstance(step, Step) or is_reordered(step):
                del planned[mark]
        self.loaded = {
            key: value
            for key, value in planned.items()
            if isinstance(value, Step) and is_plain_entry(key, model.entries[key])
        }
        # A module's extra state may have changed its shape, so it goes back whole.
        self._whole = {key: origins_of(value)[0].key for key, value in planned.items() if key not in self.loaded}
        # A key that is kept without a rule is one that its module does not need, such as batch norm's count.
        own = {row.key for row in plan.plan.rows if row.action == "missing" or (row.action == "keep" and row.lines)}
        self._own = [
            key for key in model.entries if key in own and (not original.is_adapter or self._is_of_adapter(key))
        ]
        written = dict.fromkeys([*planned, *self._own])
        for key in written:
            _check_exportable(key, model)
        firsts = {model.ties[key][0] for key in written}
        self._tied = [key for key, tie in model.ties.items() if tie[0] in firsts and key not in written]
        self.keys = [*written, *self._tied]
        self._live: dict[str, Held] = {}

    def gather(self, ranks: Ranks) -> None:
        by_tie: dict[str, Held] = {}
        for key in self.keys:
            if (first := self._model.ties[key][0]) not in by_tie:
                tensor = self._model.entries[key].detach()
                if is_distributed(tensor):
                    tensor = tensor.full_tensor()
                    tensor = tensor.cpu() if ranks.index == 0 else tensor.to("meta")
                by_tie[first] = Held(tensor)
            self._live[key] = by_tie[first]

    def exported(self, blueprint: Blueprint | None) -> Exported:
        copies = blueprint.copies(self.loaded) if blueprint else set()
        loaded = {key: step for key, step in self.loaded.items() if key not in copies}
        result = Exported({name: self._cast(self._tables.get(each, each)) for name, each in self._stored.items()})
        problems = self._restore(result, loaded)
        for key, name in self._whole.items():
            self._put(result, key, name)
        problems += self._add(result, [*self._own, *(key for key in self.loaded if key in copies)], blueprint)
        self._follow_ties(result)
        if blueprint:
            # The rules fill a shrunken tensor up from the original, and the model's configuration would not fit that.
            for key, name in blueprint.shrunken(result):
                self._put(result, key, name)
            for name in blueprint.leftovers(result):
                del result.entries[name]
        if problems := problems or self._overflows(result):
            raise refusal("Nothing was exported", problems)
        return result

    def _restore(self, result: Exported, loaded: dict[str, Step]) -> list[str]:
        dtypes = {}
        for key, step in loaded.items():
            for source in sources_of(step):
                result.givers[source.key].add(key)
                is_widened = source.dtype.is_floating_point and _is_wide_float(self._live[key].dtype)
                if self._dtype and (is_widened or _is_wide_float(source.dtype)):
                    dtypes[source.key] = self._dtype
        restored, problems = invert(loaded, self._live, dtypes)
        result.entries |= restored
        return problems

    def _add(self, result: Exported, own: list[str], blueprint: Blueprint | None) -> list[str]:
        """Each key replaces what the original has under its name and the model did not load, or else is added."""
        problems = []
        given = result.keys
        name_of = blueprint.name_of if blueprint else self._naming()
        for key in [*own, *self._tied]:
            name = name_of(key)
            twins = blueprint.twins_of(key) if blueprint else self._model.ties[key]
            is_covered = any(twin in given and self._live[twin] is self._live[key] for twin in twins)
            if name in result.givers:
                if not is_covered:
                    problems.append(
                        f"only the model has {key!r}, and {min(result.givers[name])!r} goes back under that name; "
                        "rename one in the model, or leave one out with skip=[...]"
                    )
            elif name in self._stored or not is_covered:
                self._put(result, key, name)
                given.add(key)
                if name not in self._stored:
                    result.added.append(key)
        return problems

    def _naming(self) -> Callable[[str], str]:
        """Where all names differ from their keys by one prefix, such as DDP's "module.", new names do too."""
        pairs = {_prefixes(key, sources_of(step)[0].key) for key, step in self.loaded.items()}
        of_keys, of_names = pairs.pop() if len(pairs) == 1 else ("", "")
        if (of_keys and of_names) or not all(name.startswith(of_names) for name in self._stored):
            return lambda key: key
        return lambda key: of_names + key.removeprefix(of_keys)

    def _follow_ties(self, result: Exported) -> None:
        """Of names that are one tensor in the original, those that the model lacks take the others' new values."""
        leaders: dict[Entry, str] = {}
        for name in result.givers:
            if isinstance(stored := self._stored.get(name), Values):
                leaders.setdefault(stored, name)
        for name, stored in self._stored.items():
            if (leader := leaders.get(stored, name)) == name:
                continue
            if name not in result.givers:
                result.entries[name], result.givers[name] = result.entries[leader], result.givers[leader]
            elif not self._are_tied(result, name, leader) and differ(result.entries[name], result.entries[leader]):
                result.untied.append(name)

    def _are_tied(self, result: Exported, *names: str) -> bool:
        return len({self._live[key] for name in names for key in result.givers[name]}) == 1

    def _put(self, result: Exported, key: str, name: str) -> None:
        live, stored = self._live[key], self._stored.get(name)
        like = stored.dtype if isinstance(stored, Values) and _is_wide_float(stored.dtype) else None
        result.entries[name] = self._cast(live, like)
        result.givers[name] = {key}

    def _cast(self, entry: Entry, default: torch.dtype | None = None) -> Entry:
        dtype = self._dtype or default
        if dtype and isinstance(entry, Values) and _is_wide_float(entry.dtype) and entry.dtype != dtype:
            return Cast(Source("", entry), dtype)
        return entry

    def _overflows(self, result: Exported) -> list[str]:
        problems = []
        for name, keys in result.givers.items():
            entry = result.entries[name]
            if isinstance(entry, Values) and entry.dtype == torch.float16:
                problems += [
                    f"{key!r} has values beyond the range of float16; give dtype=torch.float32"
                    for key in sorted(keys)
                    if not is_buffer(self._model, key) and _overflows_float16(self._live[key])
                ]
        return list(dict.fromkeys(problems))

    def _is_of_adapter(self, key: str) -> bool:
        """The frozen weights around an adapter are those of its base model, which has a folder of its own."""
        is_trained = getattr(self._model.entries[key], "requires_grad", False)
        return is_trained or ".lora_" in key or ".modules_to_save." in key


class _InDtype(Table):
    """A live table whose rows are exported in another dtype."""

    def __init__(self, live: Table, dtype: torch.dtype) -> None:
        super().__init__(live.row, live.parts, live.facts)
        self._dtype = dtype

    def tensors(self, key: str) -> dict[str, Values]:
        dtype = self._dtype
        return {
            name: Cast(Source(name, each), dtype) if each.dtype == self.dtype != dtype else each
            for name, each in super().tensors(key).items()
        }


def _exported_tables(model: LiveModel, weights: WeightsPlan, dtype: torch.dtype | None) -> dict[Entry, Table]:
    """For each stored table that reaches the model, what the model has now."""
    exported: dict[Entry, Table] = {}
    for key, value in weights.values.items():
        if isinstance(original := unwrapped(value), Table):
            live = _InDtype(TableCapture(key, model.tables[key]).table(), dtype or original.dtype)
            if len(live.parts) > 1:
                raise CheckpointError(
                    f"The table {key!r} is sharded, and cannot be exported. Save a checkpoint, and give that to "
                    "`tilewright ckpt convert` with a .safetensors target"
                )
            if (first := exported.setdefault(original, live)) is not live and table_difference(first, live):
                raise CheckpointError(
                    f"{key!r} and another table of the model are copies of one, and now differ; "
                    "leave all but one out with skip=[...]"
                )
    return exported


def _prefixes(key: str, name: str) -> tuple[str, str]:
    """What is left of each without the last segments that they share."""
    first, second = key.split("."), name.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return "".join(f"{each}." for each in first), "".join(f"{each}." for each in second)


def _check_exportable(key: str, model: LiveModel) -> None:
    value = model.entries[key]
    if key in model.tables:
        raise CheckpointError(
            f"Only the model has the table {key!r}. Save a checkpoint, and give that to `tilewright ckpt convert` "
            "with a .safetensors target, or leave the table out with skip=[...]"
        )
    if not isinstance(value, Tensor):
        raise CheckpointError(f"{key!r} is not a tensor, so a safetensors file cannot hold it. Leave it out with skip=")
    check_dense(value, key)
    if value.is_meta:
        raise CheckpointError(f"{key!r} is on the meta device, and has no values to export")


def _is_wide_float(dtype: torch.dtype) -> bool:
    """Floats of 8 bits and fewer are quantized values, which mean something only with their scales."""
    return dtype.is_floating_point and dtype.itemsize > 1


def _overflows_float16(values: Values) -> bool:
    if values.dtype == torch.float16 or not _is_wide_float(values.dtype):
        return False
    return any((part.isfinite() & part.half().isinf()).any() for part in map(values.read, slabs(values)))
