"""A tiny data set in MNIST's files."""

import struct

import numpy as np


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def digits():
    """Ten classes, each a bright band at its own height."""
    files = {}
    for part, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count) % 10
        images = np.repeat(255 * (np.arange(28) // 3 == labels[:, None])[:, :, None], 28, axis=2)
        files |= {f"{part}-images-idx3-ubyte": idx(images), f"{part}-labels-idx1-ubyte": idx(labels)}
    return files
