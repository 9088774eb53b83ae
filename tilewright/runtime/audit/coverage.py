"""Which of a package's Triton functions no launch has reached."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

from tilewright.compiler import frontend
from tilewright.runtime.audit.records import Record


def unreached(modules: Iterable[ModuleType], records: Iterable[Record]) -> list[str]:
    """A function is reached if it was launched or passed to a launch, or if one that is reached names it."""
    roots = {leaf for record in records for leaf in (record.kernel, *record.leaves()) if frontend.is_kernel(leaf)}
    reached = {id(function) for root in roots for function in (root, *frontend.globals_named_by(root))}
    return sorted(
        f"{module.__name__}.{name}"
        for module in modules
        for name, value in vars(module).items()
        if frontend.is_kernel(value) and value.fn.__module__ == module.__name__ and id(value) not in reached
    )


def modules_in(package: ModuleType) -> list[ModuleType]:
    names = (found.name for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."))
    return [importlib.import_module(name) for name in names if not name.endswith(".__main__")]
