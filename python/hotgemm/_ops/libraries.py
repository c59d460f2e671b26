"""Where the compiled libraries are."""

from __future__ import annotations

import sys
from pathlib import Path


def find(name: str) -> Path:
    # An editable install spreads the package over two folders: the sources and what was built.
    folders = [Path(folder, "lib") for folder in sys.modules["hotgemm"].__path__]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    raise ImportError(
        f"hotgemm's {name} is not in {' or '.join(map(str, folders))}. "
        "A source checkout has to be built first: run `pip install .` at its top."
    )
