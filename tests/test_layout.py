"""Test modules stand alone, and their folders hide no package."""

import ast
import importlib.util

from .support.problems import ROOT

FILES = sorted(path.relative_to(ROOT) for path in (ROOT / "tests").rglob("*.py"))
TEST_MODULES = {
    ".".join(path.with_suffix("").parts) for path in FILES if path.name.startswith("test_")
}


def imported_names(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(name, ".".join(path.parent.parts))
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    found = {
        str(path): names for path in FILES if (names := TEST_MODULES & {*imported_names(path)})
    }
    assert not found, "Move what they share to tests/support."


def test_every_folder_of_tests_is_a_package():
    """Else pytest puts a folder on sys.path, where tests/pymanopt could hide pymanopt itself."""
    folders = {folder for path in FILES if path.name.startswith("test_") for folder in path.parents}
    bare = [folder for folder in folders if folder.name and folder / "__init__.py" not in FILES]
    assert not bare, "Add an __init__.py."
