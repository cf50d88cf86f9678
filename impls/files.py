"""Files that must be whole or absent, and the folder where compiled kernels are kept."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, even if the disk fills or the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    # Imported here because a peer's worker, which needs only NumPy and its framework, imports this module too.
    import platformdirs

    return Path(os.environ.get("LAYERBENCH_CACHE") or platformdirs.user_cache_dir("layerbench"))
