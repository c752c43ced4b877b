"""Data files that are not in the repository."""

import pytest

from benchmarks import workloads


def or_skip(load, *args):
    try:
        return load(*args)
    except workloads.MissingData as reason:
        pytest.skip(str(reason))
