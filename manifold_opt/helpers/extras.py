"""Imports the libraries that only some features need, with an error that says what to install."""

import importlib
from typing import Any


def optional_module(name: str, feature: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(
            f"{feature} needs {package}. Install it, as with `pip install {package}`."
        ) from error


def new_axes() -> Any:
    return optional_module("matplotlib.pyplot", "plot").subplots()[1]
