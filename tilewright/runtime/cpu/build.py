"""Build C into a shared library with the system's compiler, through the disk cache."""

from __future__ import annotations

import ctypes
import functools
import json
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
_LENGTH_BYTES = 8


def find_compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CC", "")):
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
        raise MissingCompilerError(f"CC names the C compiler {command[0]!r}, which was not found. {_INSTALL}")
    if path := next(filter(None, map(shutil.which, ("gcc", "clang", "cc"))), None):
        return [path]
    raise MissingCompilerError(f"Tilewright needs a C compiler to build its kernels, and found none. {_INSTALL}")


def _own_version() -> str:
    """A hash of the CPU compiler itself."""
    files = [*_COMPILER.rglob("*.py"), *INCLUDE.glob("*.h")]
    return cache.key(*(file.read_bytes() for file in sorted(files)))


# Taken at import, so that a process that outlives an upgrade does not file its kernels under the new version.
_OWN_VERSION = _own_version()


def describe_compiler() -> str:
    finished = subprocess.run([*find_compiler(), "--version"], capture_output=True, text=True, errors="replace")
    return finished.stdout.partition("\n")[0]


def load_library(
    name: str, identity: object, flags: Sequence[str], generate: Callable[[], tuple[str, Any]]
) -> tuple[ctypes.CDLL, Any]:
    """`generate` gives C source and notes that JSON can hold. It runs only if nothing is cached for `identity`."""
    command = [*find_compiler(), *FLAGS.split(), host.native_flag(), *flags]
    installed = os.stat(command[0])
    key = cache.key(identity, command, installed.st_size, int(installed.st_mtime), host.identity(), _OWN_VERSION)
    entry = f"cpu/{name}-{key}.so"
    if found := cache.find(entry):
        path, content = found
    else:
        source, notes = generate()
        # The loader ignores what follows a library, so one file holds both, and they cannot get out of step.
        trailer = json.dumps(notes).encode()
        content = _compile(name, source, command) + trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little")
        path = cache.store(entry, content)
    length = int.from_bytes(content[-_LENGTH_BYTES:], "little")
    try:
        return ctypes.CDLL(str(path)), json.loads(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
    except OSError as error:
        raise CompileError(
            f"Cannot load a compiled kernel: {error}. If programs may not run from that folder, "
            "set TILEWRIGHT_CACHE_DIR to another."
        ) from error


@functools.cache
def _own_flags(command: tuple[str, ...]) -> list[str]:
    """Left alone, gcc copies a short row with memcpy or a string instruction, both slow to start."""
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c", "-"], input=b"", capture_output=True).stdout
    return [] if b"__clang__" in macros else ["-fno-tree-loop-distribute-patterns"]


def _compile(name: str, source: str, command: list[str]) -> bytes:
    if keep := os.environ.get("TILEWRIGHT_DUMP_DIR"):
        cache.replace_file(Path(keep, f"{name}-{cache.key(source)[:8]}.c"), source.encode())
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        output = Path(folder, "library.so")
        arguments = ["-I", str(INCLUDE), "-x", "c", "-", "-o", str(output), "-lm"]
        try:
            finished = subprocess.run(
                [*command, *_own_flags(tuple(command)), *arguments],
                input=source,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise MissingCompilerError(f"Cannot start the C compiler: {error}. {_INSTALL}") from error
        if finished.returncode or not output.exists():
            raise CompileError(f"{command[0]} failed to build {name}:\n{finished.stderr[:2000].rstrip()}")
        return output.read_bytes()
