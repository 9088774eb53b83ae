"""The disk cache and the C compiler. Importing a file again gives kernels that the process has not seen."""

import ctypes
import multiprocessing
import os
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from tests.runtime.support import import_file, run_python
from tilewright.common.errors import CompileError, MissingCompilerError
from tilewright.runtime import cache
from tilewright.runtime.cpu import build, support
from tilewright.runtime.launch import cpu_vectors, launch

LIBRARY = """
import triton
import triton.language as tl

THROUGH_MODULE = tl.constexpr(1000)
OF_CALLEE = tl.constexpr(20000)

@triton.jit
def callee():
    return 100 + OF_CALLEE

@triton.jit
def passed():
    return 300000
"""
KERNEL = """
import triton
import triton.language as tl
import cached_library

GLOBAL = tl.constexpr(10)

@triton.jit
def kernel(out_ptr, FUNCTIONS: tl.constexpr):
    tl.store(out_ptr, 1 + GLOBAL + cached_library.callee() + cached_library.THROUGH_MODULE + FUNCTIONS[0]())
"""
TOTAL = 321_111


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.builds = folder, monkeypatch, 0
        self.write()
        # Built now, so that the counts below are of kernels alone.
        support.grid_runner()
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder / "cache"))
        compile_c = build._building

        def counted(*arguments):
            self.builds += 1
            return compile_c(*arguments)

        monkeypatch.setattr(build, "_building", counted)

    def write(self, old="", new=""):
        (self.folder / "cached_library.py").write_text(LIBRARY.replace(old, new))
        (self.folder / "cached_kernel.py").write_text(KERNEL.replace(old, new))

    def load(self):
        library = import_file(self.folder / "cached_library.py")
        self.monkeypatch.setitem(sys.modules, "cached_library", library)
        kernel = import_file(self.folder / "cached_kernel.py").kernel

        def run():
            out = torch.zeros(1, dtype=torch.int32)
            launch(kernel, (1,), out, (library.passed,))
            return out.item()

        return run

    def run(self):
        return self.load()()


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def test_a_kernel_is_built_once_for_each_vector_width(project):
    for width, builds in (("avx2", 1), ("avx2", 1), ("neon", 2), ("avx2", 2)):
        with cpu_vectors(width):
            assert (project.run(), project.builds) == (TOTAL, builds)


def test_every_edit_is_noticed(project):
    assert project.run() == TOTAL
    edits = [("1 +", "2 +", 1), ("(10)", "(20)", 10), ("100 +", "200 +", 100), ("(1000)", "(2000)", 1000)]
    for old, new, gain in [*edits, ("(20000)", "(30000)", 10_000), ("300000", "400000", 100_000)]:
        project.write(old, new)
        assert project.run() == TOTAL + gain, new


def test_an_edit_that_leaves_the_c_as_it_was_builds_nothing(project, monkeypatch):
    project.run()
    project.write("@triton.jit", "# Every line moves.\n@triton.jit")
    assert project.run() == TOTAL
    monkeypatch.setattr(build, "GENERATOR_VERSION", "edited")
    assert (project.run(), project.builds) == (TOTAL, 1)
    assert len(list(project.folder.glob("cache/generated/*"))) == 3


def test_an_edited_header_is_noticed(project, monkeypatch):
    project.run()
    monkeypatch.setattr(build, "_HEADERS_VERSION", "edited")
    assert (project.run(), project.builds) == (TOTAL, 2)


def test_headers_in_the_working_directory_are_not_read(project, monkeypatch):
    (project.folder / "kernel.h").write_text("#error The user's own header\n")
    monkeypatch.chdir(project.folder)
    assert project.run() == TOTAL


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "one bit": lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(project, damage, monkeypatch):
    project.run()
    # In another folder, since the loader remembers a library by its path.
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(project.folder / "damaged"))
    for step in ("generated", "cpu"):
        (entry,) = project.folder.glob(f"cache/{step}/*")
        cache.replace_file(project.folder / "damaged" / step / entry.name, DAMAGE[damage](entry.read_bytes()))
    assert [project.run(), project.run(), project.builds] == [TOTAL, TOTAL, 2]


def test_an_entry_under_another_name_is_not_used(project):
    cache.store("first", b"content").rename(cache.directory() / "second")
    assert cache.find("second") is None


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files. The cache lies inside a file, because permissions do not bind root."""
    (tmp_path / "file").touch()
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_folder_that_cannot_be_written_has_a_lasting_stand_in(project, temporary):
    with pytest.warns(UserWarning, match=f"kept in {temporary}.*TILEWRIGHT_CACHE_DIR"):
        assert [project.run(), project.run(), project.builds] == [TOTAL, TOTAL, 1]


def open_to_all(folder, _):
    folder.chmod(0o777)


def make_a_link(folder, _):
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")))


def give_to_another_user(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    folder.rename(cache._stand_in())


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:Cannot write")
@pytest.mark.parametrize("expose", [open_to_all, make_a_link, give_to_another_user])
def test_a_stand_in_that_others_could_write_is_not_used(temporary, monkeypatch, expose):
    expose(cache.store("entry", b"content").parent, monkeypatch)
    assert cache.find("entry") is None
    before = sorted(temporary.rglob("*"))
    worker = multiprocessing.get_context("fork").Process(target=cache.store, args=("other", b"content"))
    worker.start()
    worker.join()
    assert (worker.exitcode, sorted(temporary.rglob("*"))) == (0, before)


def test_a_full_read_only_cache_is_used(project, monkeypatch):
    def refuse(path, content):
        raise PermissionError(path)

    project.run()
    monkeypatch.setattr(cache, "replace_file", refuse)
    assert (project.run(), project.builds) == (TOTAL, 1)


def test_two_threads_make_the_same_first_call(project):
    run, together = project.load(), Barrier(2)

    def at_once(_):
        together.wait()
        return run()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(at_once, range(2))) == [TOTAL, TOTAL]
    assert project.builds == 1


EIGHT_AT_ONCE = """
import multiprocessing, sys, torch
sys.path.append(sys.argv[1])
from cached_kernel import kernel
from cached_library import passed
from tilewright.runtime.launch import launch

def first_call(_):
    out = torch.zeros(1, dtype=torch.int32)
    together.wait()
    launch(kernel, (1,), out, (passed,))
    return out.item()

context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    print(*pool.map_async(first_call, range(8), chunksize=1).get(300))
"""


def test_eight_processes_make_the_same_first_call(project):
    assert run_python("-c", EIGHT_AT_ONCE, project.folder).split() == [str(TOTAL)] * 8
    entries = sorted(entry.name.split("-")[0] for entry in project.folder.glob("cache/cpu/*"))
    assert entries == ["grid", "kernel"]
    assert (project.run(), project.builds) == (TOTAL, 0)


def test_a_missing_compiler_says_what_to_install(project, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(project.folder))
    with pytest.raises(MissingCompilerError, match="apt install gcc"):
        project.run()
    monkeypatch.setenv("CC", "no-such-compiler -O1")
    with pytest.raises(MissingCompilerError, match=r"'no-such-compiler'.*apt install gcc"):
        project.run()


def test_a_failed_build_shows_the_reason_and_can_be_tried_again(project, monkeypatch):
    run, compiler = project.load(), shlex.join(build.find_compiler())
    monkeypatch.setenv("CC", f"{compiler} --no-such-option")
    with pytest.raises(CompileError, match="no-such-option"):
        run()
    monkeypatch.setenv("CC", compiler)
    assert run() == TOTAL


def test_a_compiler_that_cannot_be_started(project, monkeypatch):
    (project.folder / "broken").touch(0o755)
    monkeypatch.setenv("CC", str(project.folder / "broken"))
    with pytest.raises(MissingCompilerError, match="apt install gcc"):
        project.run()


def test_the_generated_c_can_be_kept(project, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DUMP_DIR", str(project.folder / "dump"))
    project.run()
    (source,) = project.folder.glob("dump/kernel-*.c")
    assert str(TOTAL) in source.read_text()


def test_a_long_compile_is_announced_once(project, caplog):
    build._announce.cache_clear()
    build.load_library(build.Library("short", "int one;", []))
    assert not caplog.messages
    for source in ("int one;", "int two;"):
        build.load_library(build.Library("dot", source, []))
    assert len(caplog.messages) == 1 and "is compiling" in caplog.text


def test_libraries_are_built_side_by_side_and_a_failure_waits_to_be_loaded(project):
    wanted = [build.Library("each", source, []) for source in ("int one = 1;", "nonsense", "int two = 2;")]

    def libraries():
        for started, library in enumerate(wanted):
            assert project.builds == started and not cache.find(wanted[0].entry())
            yield library

    build.build_side_by_side(libraries())
    assert ctypes.c_int.in_dll(build.load_library(wanted[2]), "two").value == 2 and project.builds == 3
    with pytest.raises(CompileError, match="failed to build each"):
        build.load_library(wanted[1])
