"""Generate C and build it with the system's compiler, each step through the disk cache.

Building costs five times what generating does, and is keyed by the C alone. So kernels that come out as the same C
share a library, and an edit to a kernel or to our compiler rebuilds only the C that it changes.
"""

from __future__ import annotations

import ctypes
import functools
import json
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilewright.common.errors import CompileError, MissingCompilerError
from tilewright.compiler import host
from tilewright.runtime import cache

_COMPILER = Path(host.__file__).parent
INCLUDE = _COMPILER / "include"
# Integers wrap, as they do in Triton. Nothing here lets the compiler reorder float arithmetic.
FLAGS = (
    "-O2 -shared -fPIC -fwrapv -ffp-contract=fast -fno-strict-aliasing -fno-math-errno -fno-trapping-math -w -Wno-psabi"
)
_INSTALL = (
    "Install gcc or clang (Debian and Ubuntu: `apt install gcc libc6-dev`; Fedora: `dnf install gcc`; "
    "conda: `conda install c-compiler`), or set CC to the path of one."
)
# Taken at import, so that a process that outlives an upgrade does not file its kernels under the new version.
_GENERATOR_VERSION = cache.key(*(file.read_bytes() for file in sorted(_COMPILER.rglob("*.py"))))
_HEADERS_VERSION = cache.key(*(file.read_bytes() for file in sorted(INCLUDE.rglob("*.h"))))


def find_compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CC", "")):
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
        raise MissingCompilerError(f"CC names the C compiler {command[0]!r}, which was not found. {_INSTALL}")
    if path := next(filter(None, map(shutil.which, ("gcc", "clang", "cc"))), None):
        return [path]
    raise MissingCompilerError(f"Tilewright needs a C compiler to build its kernels, and found none. {_INSTALL}")


def describe_compiler() -> str:
    finished = subprocess.run([*find_compiler(), "--version"], capture_output=True, text=True, errors="replace")
    return finished.stdout.partition("\n")[0]


def generated(name: str, identity: object, generate: Callable[[], Any]) -> Any:
    """What `generate` gives, as JSON reads it back. It runs only if nothing is cached for `identity`."""
    entry = f"generated/{name}-{cache.key(identity, _GENERATOR_VERSION)}.json"
    if found := cache.find(entry):
        return json.loads(found[1])
    content = json.dumps(generate()).encode()
    cache.store(entry, content)
    return json.loads(content)


def load_library(name: str, source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """`source` may include the system's headers and those in `INCLUDE`."""
    if keep := os.environ.get("TILEWRIGHT_DUMP_DIR"):
        cache.replace_file(Path(keep, f"{name}-{cache.key(source)[:8]}.c"), source.encode())
    command = [*find_compiler(), *FLAGS.split(), host.native_flag(), *flags]
    installed = os.stat(command[0])
    key = cache.key(source, command, installed.st_size, int(installed.st_mtime), host.identity(), _HEADERS_VERSION)
    entry = f"cpu/{name}-{key}.so"
    found = cache.find(entry)
    path = found[0] if found else cache.store(entry, _compile(name, source, command))
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            f"Cannot load a compiled kernel: {error}. If programs may not run from that folder, "
            "set TILEWRIGHT_CACHE_DIR to another."
        ) from error


@functools.cache
def _own_flags(command: tuple[str, ...]) -> list[str]:
    """Left alone, gcc copies a short row with memcpy or a string instruction, both slow to start.

    It also puts arithmetic off until after a run of masked loads, whose values then outnumber the registers.
    """
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c", "-"], input=b"", capture_output=True).stdout
    return [] if b"__clang__" in macros else ["-fno-tree-loop-distribute-patterns", "-fno-tree-sink"]


@functools.cache
def _announce() -> None:
    logging.getLogger("tilewright").warning(
        "Tilewright is compiling kernels for this CPU, which takes some seconds. It keeps them for later runs."
    )


def _compile(name: str, source: str, command: list[str]) -> bytes:
    # The longest build, and the sign of an empty cache.
    if name == "dot":
        _announce()
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        # C that came through a pipe would look for its headers in the user's working directory first.
        file, output = Path(folder, "library.c"), Path(folder, "library.so")
        file.write_bytes(source.encode())
        arguments = ["-I", str(INCLUDE), "-x", "c", str(file), "-o", str(output), "-lm"]
        try:
            arguments += _own_flags(tuple(command))
            finished = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise MissingCompilerError(f"Cannot start the C compiler: {error}. {_INSTALL}") from error
        if finished.returncode or not output.exists():
            raise CompileError(f"{command[0]} failed to build {name}:\n{finished.stderr[:2000].rstrip()}")
        return output.read_bytes()
