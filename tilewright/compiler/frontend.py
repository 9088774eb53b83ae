"""Triton's front end, run without a GPU. Outside the audit, only this file uses Triton's private API."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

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
    found, functions = [], [kernel]
    for function in functions:
        scope = function.get_capture_scope()
        for node in ast.walk(function.parse()):
            value = _resolve(node, scope)
            found.append(value.value if isinstance(value, tl.constexpr) else value)
            if _is_users_function(found[-1]) and found[-1] not in functions:
                functions.append(found[-1])
    return found


def _is_users_function(value: Any) -> bool:
    return isinstance(value, JITCallable) and not value.__module__.startswith("triton.")


def _globals_read(kernel: Kernel) -> list[Any]:
    """Triton's own hash misses a value read as `module.NAME`, and one that is a parameter's default."""
    return [
        value.cache_key if _is_users_function(value) else fingerprint(value)
        for value in globals_named_by(kernel)
        if _is_users_function(value) or isinstance(value, int | float | str | tuple | tl.dtype)
    ]


def _resolve(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(owner := _resolve(node.value, scope), ModuleType | type):
        return getattr(owner, node.attr, None)
    return None


def typed_ir(kernel: Kernel, signature: Mapping[str, Any], constants: Mapping[tuple[int, ...], Any]) -> str:
    """The kernel's TTIR in MLIR's generic form, inlined and simplified. `constants` is keyed by argument path."""
    from triton._C.libtriton import ir, passes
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
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    # Later versions of Triton expand block pointers in the front end.
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    passes.common.add_licm(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "cpu")
    # The bindings have no switch for the generic form, but MLIR falls back on it for a module that does not verify.
    builder = ir.builder(context)
    unfinished = builder.get_or_insert_function(module, "unfinished", builder.get_function_ty([], []), "public", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return module.str()
