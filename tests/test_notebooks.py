"""The notebooks run, at a reduced size, and are committed small and with their plots."""

import nbformat
import pytest
from nbclient import NotebookClient

from .support.problems import ROOT
from .support.sampling import in_long_tail

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# test_networks.py fits the same networks, and docs/least_squares.md solves the same problems.
LONG_TAIL = "deeponet", "least_squares", "scattering", "swish_net"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_small_and_has_its_plots(path):
    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert path.stat().st_size < 150_000


@pytest.mark.parametrize(
    "path",
    [in_long_tail(path) if path.stem in LONG_TAIL else path for path in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_notebook_runs(path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    monkeypatch.setenv("MANIFOLD_OPT_QUICK", "1")
    # Each notebook asserts its own results.
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": ROOT}}).execute()
