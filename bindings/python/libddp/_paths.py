"""Where the compiled parts of the package are."""

import os
import sys


def installed_file(*parts: str) -> str:
    # An editable install spreads the package over several folders.
    paths = [os.path.join(folder, *parts) for folder in sys.modules["libddp"].__path__]
    return next(filter(os.path.exists, paths), paths[0])


def choose_library() -> str:
    chosen = os.environ.get("LIBDDP_LIBRARY")
    return os.path.abspath(chosen) if chosen else installed_file("lib", "libddp.so.1")
