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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.common.errors import CompileError, MissingCompilerError
from tilewright.compiler import host
from tilewright.runtime import cache

_COMPILER = Path(host.__file__).parent
INCLUDE = _COMPILER / "include"
# Integers wrap, as they do in Triton. Nothing here lets the compiler reorder float arithmetic.
FLAGS = (
    "-O2 -pipe -shared -fPIC -w -Wno-psabi "
    "-fwrapv -ffp-contract=fast -fno-strict-aliasing -fno-math-errno -fno-trapping-math"
)
_INSTALL = (
    "Install gcc or clang (Debian and Ubuntu: `apt install gcc libc6-dev`; Fedora: `dnf install gcc`; "
    "conda: `conda install c-compiler`), or set CC to the path of one."
)
# Taken at import, so that a process that outlives an upgrade does not file its kernels under the new version.
GENERATOR_VERSION = cache.key(*(file.read_bytes() for file in sorted(_COMPILER.rglob("*.py"))))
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
    entry = f"generated/{name}-{cache.key(identity, GENERATOR_VERSION)}.json"
    if found := cache.find(entry):
        return json.loads(found[1])
    content = json.dumps(generate()).encode()
    cache.store(entry, content)
    return json.loads(content)


class Library(NamedTuple):
    """`source` may include the system's headers and those in `INCLUDE`."""

    name: str
    source: str
    flags: Sequence[str]

    def command(self) -> list[str]:
        return [*find_compiler(), *FLAGS.split(), host.native_flag(), *self.flags]

    def entry(self) -> str:
        """Its name in the cache."""
        installed = os.stat((command := self.command())[0])
        compiler = command, installed.st_size, int(installed.st_mtime)
        return f"cpu/{self.name}-{cache.key(self.source, compiler, host.identity(), _HEADERS_VERSION)}.so"


def build_side_by_side(libraries: Iterable[Library]) -> None:
    """Fill the cache, and start each build before the next library is asked for. `load_library` reports failures."""
    with ExitStack() as running:
        builds = {}
        for library in libraries:
            if (entry := library.entry()) not in builds and not cache.find(entry):
                builds[entry] = running.enter_context(_building(library))
        for entry, finish in builds.items():
            with suppress(CompileError):
                cache.store(entry, finish())


def load_library(library: Library) -> ctypes.CDLL:
    if keep := os.environ.get("TILEWRIGHT_DUMP_DIR"):
        cache.replace_file(Path(keep, f"{library.name}-{cache.key(library.source)[:8]}.c"), library.source.encode())
    if found := cache.find(entry := library.entry()):
        path = found[0]
    else:
        with _building(library) as finish:
            path = cache.store(entry, finish())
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

    It also puts arithmetic off until after a run of masked loads, whose values then outnumber the registers. The last
    flag only shortens the build.
    """
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c", "-"], input=b"", capture_output=True).stdout
    for_gcc = ["-fno-tree-loop-distribute-patterns", "-fno-tree-sink", "-ftrack-macro-expansion=0"]
    return [] if b"__clang__" in macros else for_gcc


@functools.cache
def _announce() -> None:
    logging.getLogger("tilewright").warning(
        "Tilewright is compiling kernels for this CPU, which takes some seconds. It keeps them for later runs."
    )


@contextmanager
def _building(library: Library) -> Iterator[Callable[[], bytes]]:
    """Starts the compiler, and gives a function that waits for what it makes."""
    # The longest build, and the sign of an empty cache.
    if library.name == "dot":
        _announce()
    command = library.command()
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        # C that came through a pipe would look for its headers in the user's working directory first.
        file, output = Path(folder, "library.c"), Path(folder, "library.so")
        file.write_bytes(library.source.encode())
        arguments = ["-I", str(INCLUDE), "-x", "c", str(file), "-o", str(output), "-lm"]
        try:
            arguments += _own_flags(tuple(find_compiler()))
            process = subprocess.Popen(
                [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
            )
        except OSError as error:
            raise MissingCompilerError(f"Cannot start the C compiler: {error}. {_INSTALL}") from error

        def finish() -> bytes:
            _, complaints = process.communicate()
            if process.returncode or not output.exists():
                raise CompileError(f"{command[0]} failed to build {library.name}:\n{complaints[:2000].rstrip()}")
            return output.read_bytes()

        with process:
            yield finish
