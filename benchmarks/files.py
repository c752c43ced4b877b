"""Files that must outlast a kill."""

from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Whenever it is read or the writer dies, the file holds all of its old text or its new."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
