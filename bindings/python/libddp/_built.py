"""Refuses a package without its extension, of which Python would blame a circular import."""

import importlib
import os

try:
    importlib.import_module("libddp._ext")
except ModuleNotFoundError as error:
    if error.name != "libddp._ext":
        raise
    raise ImportError(
        f"{os.path.dirname(__file__)} has libddp's sources, but not its compiled extension. Run "
        "pip install . in libddp's clone, and keep the folder above that one off Python's path: "
        "do not start Python in it, or name it in PYTHONPATH.",
        name=error.name,
    ) from None
