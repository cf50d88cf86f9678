"""Paths as users type them."""

import os.path
from pathlib import Path


def expand_home(path: str) -> Path:
    """`~` replaced. A `~name` that is no user's stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
