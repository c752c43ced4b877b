"""The C compiler and the cache on disk survive faults. Each is caused for real."""

import contextlib
import os
import shutil
import tempfile

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler import cache

from ..support.forks import Fork, run_in_fork
from ..support.problems import run_python, script_in, unit

SOLVE = """
    import os, resource, signal, warnings, manifold_opt as mo
    {before}
    with warnings.catch_warnings(record=True) as caught:
        result = mo.trust_regions(mo.Sphere(3), lambda x: x[0])
    assert result.converged and abs(result.cost + 1) < 1e-9
    print(result.backend, mo.cache_info().disk_hits, len(caught), *[w.message for w in caught])
"""


def solve_in_new_process(folder, before="", run=run_in_fork, **environment):
    return run(SOLVE.format(before=before), MANIFOLD_OPT_CACHE=folder, **environment)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("echo 'no input files' >&2; exit 1", "no input files"),
        ("exit 0", "failed with status 0"),
        ("kill -9 $$", "failed with status -9"),
        ('while [ "$1" != -o ]; do shift; done; echo junk > "$2"', "built and loaded"),
    ],
)
def test_failing_compiler(tmp_path, text, words):
    printed = solve_in_new_process(tmp_path / "cache", CC=script_in(tmp_path, text))
    assert printed.startswith("replay 0 1 ")
    assert words in printed
    assert not list(tmp_path.glob("cache/*"))


def test_damaged_cache_is_mended(tmp_path):
    assert solve_in_new_process(tmp_path) == "native 0 0"
    (library,) = tmp_path.iterdir()
    whole = library.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:5000] + b"\xcc" * 100 + whole[5100:]):
        library.write_bytes(damaged)
        printed = solve_in_new_process(tmp_path)
        assert printed.startswith("native 0 1 ")
        assert "damaged" in printed
    assert solve_in_new_process(tmp_path) == "native 1 0"


def test_read_only_cache():
    # Permissions do not bind root, so root gives way to another user once the imports are done.
    user = os.geteuid() or 65534
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, user, -1)
        os.chmod(folder, 0o500)
        before = (
            "mo.trust_regions(mo.Sphere(2), lambda x: x[0]); "
            f"os.environ['MANIFOLD_OPT_CACHE'] = {folder!r}; os.setuid({user})"
        )
        printed = solve_in_new_process(os.environ["MANIFOLD_OPT_CACHE"], before)
    assert printed.startswith("native ")
    assert "Permission denied" in printed


def test_cache_whose_path_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    assert solve_in_new_process(tmp_path / "file").startswith("native 0 1 The cache in")


def test_full_disk(tmp_path):
    before = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert solve_in_new_process(tmp_path, before).startswith("replay 0 1 ")
    assert not list(tmp_path.iterdir())


def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(tmp_path):
    folder = tmp_path / "new" / "cache"
    assert solve_in_new_process(folder) == "native 0 0"
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    folder.chmod(0o777)
    assert solve_in_new_process(folder).startswith("native 0 1 Others can write")


def test_another_compiler_or_cpu_gets_its_own_library(tmp_path):
    folder, wrapper = tmp_path / "cache", script_in(tmp_path, f'exec {shutil.which("cc")} "$@"')
    assert solve_in_new_process(folder) == "native 0 0"
    assert solve_in_new_process(folder, CC=wrapper) == "native 0 0"
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        printed = solve_in_new_process(folder, run=run_python, ATEN_CPU_CAPABILITY="default")
        assert printed == "native 0 0"


def test_processes_share_a_cache(tmp_path):
    script = SOLVE.format(before="")
    with contextlib.ExitStack() as stack:
        forks = [stack.enter_context(Fork(script, MANIFOLD_OPT_CACHE=tmp_path)) for _ in range(3)]
        printed = [fork.output() for fork in forks]
    assert set(printed) <= {"native 0 0", "native 1 0"}
    assert len(list(tmp_path.iterdir())) == 1


def test_disk_cache_is_bounded_and_can_be_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("MANIFOLD_OPT_CACHE", str(tmp_path))
    (tmp_path / "notes.so").write_text("the user's own")
    solve = mo.compile(mo.gradient_descent, mo.Sphere(17), lambda x: x[0])
    (first,) = tmp_path.glob("*.library")
    monkeypatch.setattr(cache, "MAX_BYTES", int(1.5 * first.stat().st_size))
    mo.compile(mo.gradient_descent, mo.Sphere(18), lambda x: x[0])
    (second,) = tmp_path.glob("*.library")
    assert second != first
    mo.clear_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.so"]
    assert solve().converged
    before = mo.cache_info().compilations
    mo.compile(mo.gradient_descent, mo.Sphere(18), lambda x: x[0])
    assert mo.cache_info().compilations == before + 1


def test_no_text_of_the_users_reaches_the_source():
    mark = "*/ system(mark) /*"
    namespace = {}
    exec(compile("def mark(x, data): return x[key] @ data[key]", mark, "exec"), namespace)
    namespace["key"] = mark
    M = mo.Product({mark: mo.Sphere(3)})
    solve = mo.compile(mo.trust_regions, M, namespace["mark"], args=({mark: unit(3)},))
    assert solve().backend == "native"
    assert "mark" not in solve.explain().source
