"""Triton's front end, run without a GPU. Beside the audit and `tw.triton`, only this uses Triton's private API."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

from tilewright.common.errors import CompileError

Kernel = Any
_PACKAGE = f"{Path(__file__).parents[1]}/"


@dataclass(frozen=True)
class Parameter:
    name: str
    is_constexpr: bool
    annotated_type: str
    specialized: bool
    has_default: bool
    default: Any


def parameters(kernel: Kernel) -> list[Parameter]:
    return [
        Parameter(p.name, p.is_constexpr, p.annotation_type, not p.do_not_specialize, p.has_default, p.default)
        for p in kernel.params
    ]


def is_kernel(value: object) -> bool:
    return isinstance(value, JITFunction)


def is_interpreted(value: object) -> bool:
    """Whether it is what `triton.jit` makes under TRITON_INTERPRET=1."""
    return type(value).__name__ == "InterpretedFunction"


def portable_path(path: str) -> str:
    """Our own files go by their place in the package, so that all its copies share their compiled kernels."""
    return "tilewright/" + path.removeprefix(_PACKAGE) if path.startswith(_PACKAGE) else path


def source_hash(kernel: Kernel) -> str:
    """Changes with the kernel's file, and with its source, the functions that it calls and the globals they read."""
    return f"{portable_path(kernel.fn.__code__.co_filename)} {kernel.cache_key} {_globals_read(kernel)}"


def fingerprint(constant: Any) -> Any:
    """The constant, in a form whose repr is the same in every process and changes with a function's source."""
    if isinstance(constant, JITCallable):
        return source_hash(constant)
    if isinstance(constant, tl.constexpr):
        return fingerprint(constant.value)
    if isinstance(constant, tuple):
        return getattr(constant, "_fields", ()), [fingerprint(part) for part in constant]
    if is_dataclass(constant) and not isinstance(constant, type):
        return type(constant).__qualname__, {
            name: fingerprint(getattr(constant, name)) for name in constant.__dataclass_fields__
        }
    return constant


def globals_named_by(kernel: Kernel) -> list[Any]:
    """The global values in the kernel's source and in that of the functions it names, Triton's own aside."""
    return [_unwrapped(reading.value) for reading in readings_of(kernel)]


class Reading(NamedTuple):
    """A name in a kernel's source, where it is looked up, and what it stood for."""

    scope: Mapping[str, Any]
    name: str
    value: Any

    def holds(self) -> bool:
        return self.scope.get(self.name) is self.value


def readings_of(kernel: Kernel) -> list[Reading]:
    found, functions = [], [kernel]
    for function in functions:
        # The second may be a copy, in which a changed global would not show.
        scopes = function.__globals__, function.get_capture_scope()
        for reading in filter(None, (_resolve(node, *scopes) for node in ast.walk(function.parse()))):
            found.append(reading)
            if _is_users_function(value := _unwrapped(reading.value)) and value not in functions:
                functions.append(value)
    return found


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _is_users_function(value: Any) -> bool:
    return isinstance(value, JITCallable) and not value.__module__.startswith("triton.")


def _globals_read(kernel: Kernel) -> list[Any]:
    """Triton's own hash misses a value read as `module.NAME`, and one that is a parameter's default."""
    return [
        value.cache_key if _is_users_function(value) else fingerprint(value)
        for value in globals_named_by(kernel)
        if _is_users_function(value) or isinstance(value, int | float | str | tuple | tl.dtype)
    ]


def _resolve(node: ast.AST, module: Mapping[str, Any], captured: Mapping[str, Any]) -> Reading | None:
    if isinstance(node, ast.Name) and node.id in captured:
        value = captured[node.id]
        return Reading(module if module.get(node.id) is value else captured, node.id, value)
    if isinstance(node, ast.Attribute) and (owner := _resolve(node.value, module, captured)):
        if isinstance(owner.value, ModuleType | type):
            holders = getattr(owner.value, "__mro__", [owner.value])
            if names := next((vars(each) for each in holders if node.attr in vars(each)), None):
                return Reading(names, node.attr, names[node.attr])
    return None


def typed_ir(kernel: Kernel, signature: Mapping[str, Any], constants: Mapping[tuple[int, ...], Any]) -> str:
    """The kernel's TTIR in MLIR's generic form, inlined and simplified. `constants` is keyed by argument path."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource
    from triton.compiler.errors import CompilationError

    backend = CUDABackend(GPUTarget("cuda", 90, 32))
    # Fusion plays no part in the front end, but Triton 3.9 warns when it is left unsaid.
    options = backend.parse_options({"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, dict(signature), dict(constants))
    try:
        module = source.make_ir(
            backend.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    except CompilationError as error:
        # The innermost of Triton's errors quotes the source, and the one that caused it may hold the reason.
        quoting = error
        while isinstance(quoting.__cause__, CompilationError):
            quoting = quoting.__cause__
        reason = str(quoting.__cause__ or "")
        details = str(quoting) if reason in str(quoting) else f"{quoting}\n{reason}"
        raise CompileError(f"Triton rejects the kernel {kernel.__name__}: {details}") from error
    return generic_form(simplified(module))


def simplified(module: Any, *, combines: bool = False) -> Any:
    """With `combines`, `acc += tl.dot(a, b)` and the like become one operation, as they do for a GPU."""
    from triton._C.libtriton import ir, passes

    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    # Later versions of Triton expand block pointers in the front end.
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    if combines:
        passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_licm(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "cpu")
    return module


def generic_form(module: Any) -> str:
    """It spoils the module: the bindings have no switch for that form, but MLIR uses it for what does not verify."""
    from triton._C.libtriton import ir

    builder = ir.builder(module.context)
    unfinished = builder.get_or_insert_function(module, "unfinished", builder.get_function_ty([], []), "public", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return module.str()
