"""`triton.autotune` on the CPU. Its configurations were written for GPUs, and only a few are worth building."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Config

from tilewright.common.errors import UnsupportedOperationError
from tilewright.triton.launcher import Handle, load_together
from tilewright.triton.routing import CPU, driver_for, inspector, is_beside_gpu, served_by

MOST_CONFIGS = 6


def _distinct(tuner: Autotuner, configs: list[Config]) -> list[Config]:
    """One of each group that differs only in what the kernel cannot see, such as `num_warps`."""
    found: dict[str, Config] = {}
    for config in configs:
        seen = [(name, value) for name, value in config.all_kwargs().items() if name in tuner.arg_names]
        found.setdefault(repr((seen, config.kwargs.get("enable_fp_fusion"), config.pre_hook)), config)
    return list(found.values())


def _by_promise(configs: list[Config]) -> list[Config]:
    """First a spread of sizes, from the largest tile down, and then the rest."""

    def size(config: Config) -> int:
        return math.prod(value for value in config.kwargs.values() if type(value) is int and value > 0)

    ranked = sorted(configs, key=size, reverse=True)
    spread = {round(step * (len(ranked) - 1) / (MOST_CONFIGS - 1)) for step in range(MOST_CONFIGS)}
    return [ranked[rank] for rank in sorted(range(len(ranked)), key=lambda rank: rank not in spread)]


def _shortlist(tuner: Autotuner, configs: list[Config], keywords: dict[str, Any]) -> list[Config]:
    """Those that compile, built side by side."""
    chosen: list[Config] = []
    wanted = {}
    arguments, given = tuner.nargs.values(), {name: value for name, value in keywords.items() if name != "warmup"}
    for config in _by_promise(configs) if len(configs) > MOST_CONFIGS else configs:
        if len(chosen) == MOST_CONFIGS:
            break
        named = tuner.nargs | keywords | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(named)
        try:
            handle = tuner.fn.warmup(*arguments, **given, **config.all_kwargs())
            if isinstance(handle, Handle):
                handle.run.as_c()
        except (CompileTimeAssertionFailure, UnsupportedOperationError):
            continue
        chosen.append(config)
        # A heuristic or a default may supply an argument, and then the launch itself builds the kernel.
        if isinstance(handle, Handle) and handle.run.passed_names <= named.keys():
            wanted[handle.run] = handle.run.variant_for([named.get(name) for name in tuner.arg_names])
    load_together(wanted)
    return chosen or configs[:1]


def prune_configs(original: Callable[..., list[Config]]) -> Callable[..., list[Config]]:
    @functools.wraps(original)
    def prune(self: Autotuner, keywords: dict[str, Any]) -> list[Config]:
        configs = original(self, keywords)
        if inspector.get() or driver_for(tuple(self.nargs.values()), keywords) is not CPU:
            return configs
        return _shortlist(self, configs, keywords) if len(configs := _distinct(self, configs)) > 1 else configs

    return prune


def _for_cpu(tuner: Autotuner) -> Autotuner:
    """Its choices are filed by shapes and dtypes alone, so beside a GPU the CPU needs a tuner of its own."""
    if is_beside_gpu():
        if "tilewright_twin" not in vars(tuner):
            tuner.tilewright_twin = twin = copy.copy(tuner)
            twin.cache = {}
            vars(twin).pop("do_bench", None)
        tuner = tuner.tilewright_twin
    if tuner.use_cuda_graph:
        tuner.do_bench = CPU.get_benchmarker()
    return tuner


def run_tuner(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(self: Autotuner, *args: Any, **keywords: Any) -> Any:
        if inspector.get():
            return _inspect_each(self, args, keywords)
        if (chosen := driver_for(args, keywords)) is not CPU:
            with served_by(chosen):
                return original(self, *args, **keywords)
        with served_by(CPU):
            handle = original(tuner := _for_cpu(self), *args, **keywords)
        self.best_config = tuner.best_config
        return handle

    return run


def _inspect_each(tuner: Autotuner, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    tuner.nargs, handle = dict(zip(tuner.arg_names, args, strict=False)), None
    for config in tuner.prune_configs(keywords):
        if config.pre_hook:
            config.pre_hook(tuner.nargs | keywords | config.all_kwargs())
        try:
            handle = tuner.fn.run(*args, **keywords, **config.all_kwargs())
        except CompileTimeAssertionFailure:
            continue
        tuner.best_config = config
    tuner.nargs = None
    return handle
