"""Samples from `.npy`, CSV and image files, a block at a time, so that memory does not grow with their number."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Embedding, Shape
from layerbench.models import images
from layerbench.models.shapes import SampleShape, fits, loosened, may_be_one_sample, network_for
from layerbench.models.stored import StoredNetwork
from layerbench.models.tables import read_table

Preprocess = Literal["fft", "unit"]
BLOCK_VALUES = 1 << 20
BLOCK_ROWS = 4096
CSV_COST = 16
"""A CSV's values take about this many times the memory, since they pass through Python's strings."""
MAX_SAMPLE_VALUES = 1 << 29
NPY = b"\x93NUMPY"
IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")


@dataclass(frozen=True)
class Block:
    """Samples first. `files` names each sample, if they are images."""

    samples: HostArray
    files: Sequence[Path] = ()


def list_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the images in it."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            inside = [one for one in path.iterdir() if one.suffix.lower() in images.SUFFIXES and one.is_file()]
            if not (inside := sorted(one for one in inside if not one.name.startswith("."))):
                raise ValueError(f"{path} is a folder with no BMP, PNG or JPEG in it. Name the files.")
            files += inside
        elif path.is_file():
            files.append(path)
        else:
            raise ValueError(f"{path} {'is a pipe or a device' if path.exists() else 'does not exist'}. Name a file.")
    return files


def kind_of(path: Path) -> Literal["npy", "image", "csv"]:
    with path.open("rb") as file:
        start = file.read(len(NPY))
    if start == NPY or path.suffix.lower() in (".npy", ".npz"):
        return "npy"
    return "image" if start.startswith(IMAGE_STARTS) or path.suffix.lower() in images.SUFFIXES else "csv"


class InputReader:
    """Raises ValueError, naming the file. Without `strict`, a length or an image's size may differ from the stored."""

    def __init__(self, network: StoredNetwork, strict: bool, double: bool) -> None:
        self._layers, self._stored = network.layers, network.sample_shape
        self._wanted = network.sample_shape if strict else loosened(network.layers, network.sample_shape)
        first = network.layers[0]
        self._vocabulary = first.vocabulary if isinstance(first, Embedding) else None
        self._type: type[np.floating[Any]] = np.float64 if double or self._vocabulary else np.float32

    def _mismatch(self, path: Path, given: str, advice: str, wanted: SampleShape | None = None) -> ValueError:
        sizes = ["any" if size is None else str(size) for size in wanted or self._wanted]
        takes = ", ".join(["samples", *(sizes[:-1] if self._vocabulary else sizes)])
        return ValueError(f"{path} {given}, and the model takes ({takes}). {advice}")

    def _rows(self, path: Path, sample: Shape, cost: int = 1) -> int:
        """For a block. A power of two, as the model's batches are."""
        if math.prod(sample) > MAX_SAMPLE_VALUES:
            raise ValueError(f"A sample of {path} has over {MAX_SAMPLE_VALUES:,} values, which is the limit. Split it.")
        try:
            output = network_for(self._layers, sample).output_shape
        except ValueError as error:
            raise ValueError(f"{path} has samples of the shape {sample}, which do not fit. {error}") from None
        fitting = BLOCK_VALUES // max(math.prod(sample) * cost, math.prod(output))
        return 1 << max(1, min(BLOCK_ROWS, fitting)).bit_length() - 1

    def _checked(self, path: Path, raw: HostArray, start: int) -> Block:
        with np.errstate(over="ignore"):
            samples = raw.astype(self._type, copy=False)
        good, advice = np.isfinite(samples), f"Use finite numbers that fit {samples.dtype}."
        if self._vocabulary:
            good &= (samples >= 0) & (samples < self._vocabulary) & (samples == np.floor(samples))
            advice = f"Use tokens, whole numbers from 0 to {self._vocabulary - 1}."
        if not good.all():
            place = np.unravel_index(good.argmin(), good.shape)
            raise ValueError(f"{path}: sample {start + place[0] + 1} has the value {raw[place]}. {advice}")
        return Block(samples)

    def npy(self, path: Path) -> Iterator[Block]:
        # Reading, and not mapping: the pages of a map would count as the process's memory.
        with path.open("rb") as file:
            shape, fortran, dtype = _npy_header(path, file)
            sample = (*shape[1:], 1) if len(shape) == len(self._wanted) and self._wanted[-1] == 1 else shape[1:]
            if not fits(sample, self._wanted) or (may_be_one_sample(shape, self._wanted) and not self._vocabulary):
                advice = (
                    "Add an axis for the samples" if fits(shape, self._wanted) else "Reshape it, with the samples first"
                )
                raise self._mismatch(path, f"has the shape {shape}", f"{advice}.")
            count, values, size, origin = shape[0], math.prod(sample), dtype.itemsize, file.tell()
            step = self._rows(path, sample)
            for start in range(0, count, step):
                rows = min(step, count - start)
                if fortran:
                    offsets = (origin + (column * count + start) * size for column in range(values))
                    raw = b"".join(os.pread(file.fileno(), rows * size, offset) for offset in offsets)
                else:
                    raw = file.read(rows * values * size)
                block = np.frombuffer(raw, dtype).reshape((rows, *sample), order="F" if fortran else "C")
                yield self._checked(path, block, start)

    def csv(self, path: Path, tell: Callable[[str], None]) -> Iterator[Block]:
        """A row is one sample, in row-major order. `tell` hears of rows that are left out, but for a header."""
        table = read_table(path)
        has_index = table.columns[:1] in (("",), ("Unnamed: 0",))
        columns = range(has_index, table.width)
        # The stored length, even where it is free: otherwise a table of steps would pass for sequences of one step.
        fixed = math.prod(size for size in self._stored if size)
        sample = tuple(size or len(columns) // fixed for size in self._stored)
        free = self._stored.count(None)
        if math.prod(sample) != len(columns) or free > 1 or (free and len(columns) == fixed):
            needed = "all of a sample's steps" if free else f"a sample's {fixed} values"
            extra = ", with no column of labels or names" if not free and len(columns) > fixed else ""
            advice = f"Put {needed} in one row{extra}, or give an .npy file."
            raise self._mismatch(path, f"has the shape (rows, {len(columns)})", advice, self._stored)
        rows, step, count, last = table.rows(), self._rows(path, sample, CSV_COST), 0, 0
        while block := list(islice(rows, step)):
            if not (count or table.columns) and len(columns) > 1 and block[0].cells == list(map(str, columns)):
                tell(f"{path} starts with 0,1,…, which is taken as a sample. If that is pandas' header, remove it.")
            values = np.array([[table.number(row, column) for column in columns] for row in block])
            yield self._checked(path, values.reshape(-1, *sample), count)
            count, last = count + len(block), block[-1].number
        # In a lone column, a missing value looks like a blank row, and a spoilt first one like a header.
        if skipped := last - count - bool(table.columns):
            tell(
                f"{path} has {count:,} samples in rows {table.first_row:,} to {last:,}, and {skipped:,} blank or title "
                "rows were left out. Check that none of those is a sample."
            )

    def images(
        self, paths: Sequence[Path], preprocess: Preprocess | None, on_bad: Callable[[images.ImageError], None]
    ) -> Iterator[Block]:
        """An image that cannot be read or scored goes to `on_bad`, and is left out."""
        if preprocess == "fft" and not fits(images.SPECTRUM_SHAPE, self._wanted):
            given = f"becomes a spectrum of the shape {images.SPECTRUM_SHAPE}"
            raise self._mismatch(paths[0], given, "Leave out --preprocess fft, or use a blur scorer.")

        def each() -> Iterator[tuple[Path, HostArray]]:
            for path in paths:
                try:
                    yield path, images.read_spectrum(path) if preprocess == "fft" else self._pixels(path)
                except images.ImageError as error:
                    on_bad(error)

        for shape, alike in groupby(each(), lambda pair: pair[1].shape):
            while block := list(islice(alike, self._rows(paths[0], shape))):
                samples = np.array([sample for _, sample in block], self._type)
                yield Block(samples / 255 if preprocess == "unit" else samples, [path for path, _ in block])

    def _pixels(self, path: Path) -> HostArray:
        """A model of (height, width) takes grey images too, and one of vectors takes either kind flattened."""
        channels = {2: 1, 3: self._wanted[-1]}.get(len(self._wanted))
        pixels = images.read_pixels(path, channels if channels in images.MODES else 3)
        pixels = pixels[..., 0] if len(self._wanted) == 2 else pixels
        if len(self._wanted) == 1 and self._wanted != images.SPECTRUM_SHAPE:
            if self._wanted == (pixels.size // 3,):
                return images.read_pixels(path, 1).ravel()
            if self._wanted == (pixels.size,):
                return pixels.ravel()
        if not fits(pixels.shape, self._wanted):
            advice = "Add --preprocess fft." if self._wanted == images.SPECTRUM_SHAPE else "Resize it."
            raise self._mismatch(path, f"has the shape {pixels.shape}", advice)
        return pixels


def _npy_header(path: Path, file: IO[bytes]) -> tuple[Shape, bool, np.dtype[np.generic]]:
    try:
        major, _ = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, SyntaxError, TokenError):
        raise ValueError(f"{path} is not an .npy file, or is cut off. Save one array with numpy.save.") from None
    if dtype.kind not in "biuf":
        raise ValueError(f"{path} holds values of the type {dtype}. Save an array of integers or floats.")
    if not shape or min(shape) < 1:
        raise ValueError(f"{path} has the shape {shape}, and so no samples. Give at least one.")
    if path.stat().st_size < file.tell() + math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{path} is cut off: it is too short for its shape {shape}. Copy or save it again.")
    return shape, fortran, dtype
