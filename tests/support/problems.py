"""Small problems and tools that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
EXHAUSTIVE = "MANIFOLD_OPT_EXHAUSTIVE" in os.environ


def tensor(*entries):
    return torch.tensor(entries, dtype=torch.float64)


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def symmetric(n, seed=0, dtype=torch.float64):
    matrix = normal(n, n, seed=seed, dtype=dtype)
    return (matrix + matrix.T) / 2


def unit(n, seed=1, dtype=torch.float64):
    vector = normal(n, seed=seed, dtype=dtype)
    return vector / vector.norm()


def quadratic_form(x, matrix):
    return x @ matrix @ x


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def lowest_eigenvalue(matrix):
    return torch.linalg.eigvalsh(matrix)[0]


def assert_solved(result, point, backend="native", atol=1e-6):
    assert result.converged, result.message
    assert result.backend == backend
    torch.testing.assert_close(result.point, point, atol=atol, rtol=0)


def script_in(folder, text):
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def python_command(script):
    return [sys.executable, "-c", textwrap.dedent(script)]


def run_python(script, cwd=ROOT, **environment):
    """Run `script` in a new process, and give what it printed."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    run = subprocess.run(
        python_command(script),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()
