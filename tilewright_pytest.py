"""The pytest option `--triton-cpu`. It lies outside the package, which a run without it then never imports."""

from __future__ import annotations

from contextlib import ExitStack

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilewright")
    # Two flags, since one with an optional value would swallow a path that follows it.
    group.addoption("--triton-cpu", action="store_true", help="run Triton kernels on CPU tensors natively")
    group.addoption(
        "--triton-cpu=checked", action="store_true", dest="triton_cpu_checked", help="and check their memory accesses"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may import kernels that ask for Triton's driver."""
    options = early_config.known_args_namespace
    if options.triton_cpu or options.triton_cpu_checked:
        import tilewright

        early_config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(tilewright.triton.checked() if options.triton_cpu_checked else tilewright.triton.enable())
