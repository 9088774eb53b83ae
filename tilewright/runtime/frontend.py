"""Triton's front end, run without a GPU. All use of Triton's private API is in this file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.runtime.errors import CompileError

Kernel = Any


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
    from triton.runtime.jit import JITFunction

    return isinstance(value, JITFunction)


def source_hash(kernel: Kernel) -> str:
    """The kernel's file, and a hash of its source and of every function that it calls."""
    return f"{kernel.fn.__code__.co_filename} {kernel.cache_key}"


def typed_ir(kernel: Kernel, signature: Mapping[str, Any], constants: Mapping[tuple[int, ...], Any]) -> str:
    """The kernel's TTIR in MLIR's generic form, inlined and simplified. `constants` is keyed by argument path."""
    from triton._C.libtriton import ir, passes
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource
    from triton.compiler.errors import CompilationError

    backend = CUDABackend(GPUTarget("cuda", 90, 32))
    options = backend.parse_options({"debug": True, "sanitize_overflow": False})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, dict(signature), dict(constants))
    try:
        module = source.make_ir(
            backend.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    except CompilationError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CompileError(f"Triton rejects the kernel {kernel.__name__}: {cause}") from error
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "cpu")
    # The bindings have no switch for the generic form, but MLIR falls back on it for a module that does not verify.
    builder = ir.builder(context)
    unfinished = builder.get_or_insert_function(module, "unfinished", builder.get_function_ty([], []), "public", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return module.str()
