"""One small eigenproblem, for the tests that follow a solve step by step."""

import manifold_opt as mo

from .problems import quadratic_form, symmetric, unit

A, START = symmetric(12), unit(12)


def solve(solver=mo.gradient_descent, x0=START, **options):
    result = solver(mo.Sphere(12), quadratic_form, x0=x0, args=(A,), **options)
    assert result.backend == options.get("backend", "native")
    return result
