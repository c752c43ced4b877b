"""Teaching scripts. Run each from the repository's root, as in `python -m examples.completion`."""
