"""IDX files of bytes, as MNIST comes in: a magic number, each axis's size, and the values."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from layerbench.impls.dtypes import HostArray

MAX_BYTES = 1 << 30
SEARCHED = ("*", "*/*", "*/raw/*")
"""Kaggle's archive has a folder for each file, and torchvision keeps them in MNIST/raw."""


def find_idx(folder: Path, name: str) -> Path:
    """`name` is such as train-images-idx3-ubyte. Unpacked copies often have a dot before `idx`."""
    pattern = re.compile(name.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    for where in SEARCHED:
        if found := sorted(path for path in folder.glob(where) if pattern.fullmatch(path.name) and path.is_file()):
            return found[0]
    raise ValueError(f"{folder} has no {name}, packed or not. Give the folder that holds MNIST's four files.")


def read_idx(path: Path, axes: int) -> HostArray:
    """Packed with gzip or not, whatever its name says."""
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + axes}I", file.read(4 + 4 * axes))
            if magic != 0x800 + axes:
                raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes. Get it again.")
            if (size := math.prod(shape)) > MAX_BYTES:
                raise ValueError(f"{path} declares {size:,} bytes, over the limit of {MAX_BYTES:,}. Use a smaller one.")
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is cut off, damaged or unreadable ({error}). Get it again.") from None
    if len(content) != size or not size:
        raise ValueError(f"{path} does not hold the {' × '.join(map(str, shape))} values it declares. Get it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)
