"""The examples in the manual run, and the reference is whole."""

import re

import pytest

import manifold_opt as mo

from .problems import ROOT

PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL):
        exec(compile(example, name, "exec"), namespace)
    assert "mo" in namespace


@pytest.mark.parametrize("name", mo.__all__)
def test_public_name_is_documented(name):
    assert getattr(mo, name).__doc__
    assert re.search(rf"`(mo\.)?{name}\b", PAGES["reference.md"])
