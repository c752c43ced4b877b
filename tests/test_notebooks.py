"""The notebooks run, at a reduced size, and are committed small and with their plots."""

import nbformat
import pytest
from nbclient import NotebookClient

from .support.problems import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert path.stat().st_size < 150_000
    monkeypatch.setenv("MANIFOLD_OPT_QUICK", "1")
    # Each notebook asserts its own results.
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": ROOT}}).execute()
