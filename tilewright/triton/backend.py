"""Triton's compiler backend for the CPU. Its "binary" is the kernel's IR, which the launcher turns into C."""

from __future__ import annotations

import dataclasses
from typing import Any

from triton import knobs
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions

from tilewright.compiler import frontend, host
from tilewright.runtime import cache, settings
from tilewright.runtime.cpu.build import GENERATOR_VERSION

NAME, BINARY = "cpu", "cpuir"
# The front end accepts what it would for an H100, so that a kernel which passes here compiles there.
_LIKE = GPUTarget("cuda", 90, 32)
# Of AMD's, Intel's and other CPU backends, and of earlier versions of NVIDIA's.
_OTHERS_OPTIONS = """waves_per_eu matrix_instr_nonkdim kpack schedule_hint allow_flush_denorm grf_mode num_cpu_threads
    num_threads num_consumer_groups num_buffers_warp_spec reg_dec_producer reg_inc_consumer""".split()

# `hash_with_globals` is for what Triton's own hash of a kernel misses.
Options: Any = dataclasses.make_dataclass(
    "Options",
    [
        (name, Any, None)
        for name in [*_OTHERS_OPTIONS, "hash_with_globals"]
        if name not in CUDAOptions.__dataclass_fields__
    ],
    bases=(CUDAOptions,),
    namespace={"hash": lambda self: cache.key(self.__dict__)},
    frozen=True,
)


def cpu_target() -> GPUTarget:
    # Libraries divide by the size of a warp.
    return GPUTarget(NAME, host.native_vectors().name, _LIKE.warp_size)


class CpuBackend(BaseBackend):
    binary_ext = BINARY

    def __init__(self, target: GPUTarget) -> None:
        super().__init__(target)
        self._like = CUDABackend(_LIKE)

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == NAME

    def hash(self) -> str:
        """The autotuner stores its timings under it too."""
        return cache.key(GENERATOR_VERSION, host.identity(), settings.current.checked)

    def parse_options(self, options: dict[str, Any]) -> Any:
        given = {name: value for name, value in options.items() if name in Options.__dataclass_fields__}
        given = {"enable_fp_fusion": knobs.language.default_fp_fusion} | {
            name: value for name, value in given.items() if value is not None
        }
        fixed = {"backend_name": NAME, "arch": f"sm{_LIKE.arch}", "supported_fp8_dtypes": ("fp8e4nv", "fp8e5")}
        return Options(**{"max_num_imprecise_acc_default": 0} | given | fixed)

    def add_stages(self, stages: dict[str, Any], options: Any, language: Any = None) -> None:
        def as_binary(module: Any, metadata: dict[str, Any]) -> bytes:
            # Callers divide the shared memory of a device by this.
            metadata |= {"name": module.get_entry_func_name(), "shared": 1}
            return frontend.generic_form(module).encode()

        stages["ttir"] = lambda module, _: frontend.simplified(module, combines=True)
        stages[BINARY] = as_binary

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def load_dialects(self, context: Any) -> None:
        self._like.load_dialects(context)

    def get_codegen_implementation(self, options: Any) -> dict[str, Any]:
        return self._like.get_codegen_implementation(options)

    def get_module_map(self) -> dict[str, Any]:
        return self._like.get_module_map()

    @staticmethod
    def parse_attr(description: str) -> list[Any]:
        """Alignment changes nothing in our code, so kernels that differ only in that share it."""
        return []
