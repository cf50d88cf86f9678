"""Samples from `.npy`, CSV and image files, a block at a time, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Embedding, Shape
from layerbench.impls.rounding import power_of_two_up_to
from layerbench.models.inputs import images, npy
from layerbench.models.inputs.lengths import Lengths
from layerbench.models.inputs.table_notes import doubts
from layerbench.models.inputs.tables import PANDAS_INDEX, CsvOptions, read_table
from layerbench.models.shapes import SampleShape, fits, loosened, may_be_one_sample, network_for, sample_of
from layerbench.models.stored import StoredNetwork

Preprocess = Literal["fft", "unit"]
BLOCK_VALUES = 1 << 20
BLOCK_ROWS = 4096
CSV_COST = 16
"""A CSV's values take about this many times the memory, since they pass through Python's strings."""
MAX_SAMPLE_VALUES = 1 << 29
IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")


@dataclass(frozen=True)
class Block:
    """Samples first. `files` names each sample, if they are images. `lengths` is for padded sequences."""

    samples: HostArray
    files: Sequence[Path] = ()
    lengths: HostArray | None = None


def list_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the images in it."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            visible = (one for one in path.iterdir() if one.is_file() and not one.name.startswith("."))
            inside = sorted(one for one in visible if one.suffix.lower() in images.SUFFIXES)
            if not inside:
                raise ValueError(f"{path} is a folder with no BMP, PNG or JPEG in it. Name the files.")
            files += inside
        elif path.is_file():
            files.append(path)
        else:
            raise ValueError(f"{path} {'is a pipe or a device' if path.exists() else 'does not exist'}. Name a file.")
    return files


def kind_of(path: Path) -> Literal["npy", "image", "csv"]:
    with path.open("rb") as file:
        start = file.read(len(npy.SIGNATURE))
    if start == npy.SIGNATURE or path.suffix.lower() in (".npy", ".npz"):
        return "npy"
    return "image" if start.startswith(IMAGE_STARTS) or path.suffix.lower() in images.SUFFIXES else "csv"


class InputReader:
    """Reads samples that fit a network, or raises ValueError, naming the file.

    Without `strict`, a length or an image's size may differ from the stored one. `double` keeps values in float64.
    """

    def __init__(self, network: StoredNetwork, strict: bool, double: bool, lengths: Lengths | None = None) -> None:
        self._lengths = lengths
        self._image_output: Shape | None = None
        self._layers, self._edges, self._stored = network.layers, network.edges, network.sample_shape
        self._wanted = self._stored if strict else loosened(self._layers, self._edges, self._stored)
        first = network.layers[0]
        self._vocabulary = first.vocabulary if isinstance(first, Embedding) else None
        self._type: type[np.floating[Any]] = np.float64 if double or self._vocabulary else np.float32

    def _mismatch(self, path: Path, given: str, advice: str, wanted: SampleShape | None = None) -> ValueError:
        sizes = ["any" if size is None else str(size) for size in wanted or self._wanted]
        takes = ", ".join(["samples", *(sizes[:-1] if self._vocabulary else sizes)])
        return ValueError(f"{path} {given}, and the model takes ({takes}). {advice}")

    def _block_rows(self, path: Path, sample: Shape, cost: int = 1) -> int:
        """How many samples go in a block. A power of two, as the model's batches are."""
        if math.prod(sample) > MAX_SAMPLE_VALUES:
            raise ValueError(f"A sample of {path} has over {MAX_SAMPLE_VALUES:,} values, which is the limit. Split it.")
        try:
            output = network_for(self._layers, sample, edges=self._edges).output_shape
        except ValueError as error:
            raise ValueError(f"{path} has samples of the shape {sample}, which do not fit. {error}") from None
        fitting = BLOCK_VALUES // max(math.prod(sample) * cost, math.prod(output))
        return power_of_two_up_to(min(BLOCK_ROWS, fitting))

    def _checked(self, path: Path, raw: HostArray, start: int, lengths: HostArray | None) -> Block:
        """`start` is how many samples of the file came before these."""
        if lengths is not None:
            raw = np.where((np.arange(raw.shape[1]) < lengths[:, None])[:, :, None], raw, 0)
        with np.errstate(over="ignore"):
            samples = raw.astype(self._type, copy=False)
        good, advice = np.isfinite(samples), f"Use finite numbers that fit {samples.dtype}."
        if self._vocabulary:
            good &= (samples >= 0) & (samples < self._vocabulary) & (samples == np.floor(samples))
            advice = f"Use tokens, whole numbers from 0 to {self._vocabulary - 1}."
        if not good.all():
            place = np.unravel_index(good.argmin(), good.shape)
            raise ValueError(f"{path}: sample {start + place[0] + 1} has the value {raw[place]}. {advice}")
        return Block(samples, lengths=lengths)

    def npy(self, path: Path) -> Iterator[Block]:
        with path.open("rb") as file:
            reader = npy.NpyReader(path, file)
            shape = reader.shape
            omits_last_axis = len(shape) == len(self._wanted) and self._wanted[-1] == 1
            sample = (*shape[1:], 1) if omits_last_axis else shape[1:]
            if not fits(sample, self._wanted) or (may_be_one_sample(shape, self._wanted) and not self._vocabulary):
                one_sample = fits(shape, self._wanted)
                advice = "Add an axis for the samples." if one_sample else "Reshape it, with the samples first."
                raise self._mismatch(path, f"has the shape {shape}", advice)
            rows = self._block_rows(path, sample)
            for start in range(0, shape[0], rows):
                block = reader.read(start, rows)
                lengths = self._lengths.take(len(block), sample[0]) if self._lengths else None
                yield self._checked(path, block[..., None] if omits_last_axis else block, start, lengths)

    def _sample_in_row(self, path: Path, width: int) -> Shape:
        """The shape of a sample that is flattened into that many columns."""
        # The stored length, even where it is free: otherwise a table of steps would pass for sequences of one step.
        fixed = math.prod(size for size in self._stored if size)
        sample = tuple(size or width // fixed for size in self._stored)
        free = self._stored.count(None)
        if math.prod(sample) != width or free > 1 or (free and width == fixed):
            needed = "all of a sample's steps" if free else f"a sample's {fixed} values"
            extra = ", with no column of labels or names" if not free and width > fixed else ""
            advice = f"Put {needed} in one row{extra}, or give an .npy file. If the columns were split wrongly, name "
            advice += "the separator with --separator (semicolon, for one column)."
            raise self._mismatch(path, f"has the shape (rows, {width})", advice, self._stored)
        return sample

    def csv(self, path: Path, options: CsvOptions, tell: Callable[[str], None]) -> Iterator[Block]:
        """A row is one sample, in row-major order. `tell` hears of rows that are left out, or could be a header."""
        table = read_table(path, options=options)
        if self._lengths and not table.columns:
            # Padding may be blank, so the usual row does not show the width.
            widest = max(len(row.cells) for row in table.all_rows() if row.number >= table.first_row)
            table = replace(table, width=max(widest, math.prod(size or 1 for size in self._stored)))
        columns = range(1 if table.columns[:1] in PANDAS_INDEX else 0, table.width)
        table, sample = replace(table, in_use=columns), self._sample_in_row(path, len(columns))
        rows, block_rows = table.rows(), self._block_rows(path, sample, CSV_COST)
        count = 0
        while block := list(islice(rows, block_rows)):
            lengths = self._lengths.take(len(block), sample[0]) if self._lengths else None
            values = np.zeros((len(block), len(columns)))
            for index, row in enumerate(block):
                live = columns if lengths is None else columns[: lengths[index] * sample[1]]
                values[index, : len(live)] = [table.number(row, column) for column in live]
            yield self._checked(path, values.reshape(-1, *sample), count, lengths)
            count += len(block)
        # The first step is never padding.
        for note in doubts(table, columns[: sample[1]] if self._lengths else columns):
            tell(note)

    def images(
        self,
        paths: Sequence[Path],
        preprocess: Preprocess | None,
        on_bad: Callable[[images.ImageError], None],
        tell: Callable[[str], None],
    ) -> Iterator[Block]:
        """An image that cannot be read or scored goes to `on_bad`, and is left out. `tell` hears of what is ignored."""
        if preprocess == "fft" and not fits(images.SPECTRUM_SHAPE, self._wanted):
            given = f"becomes a spectrum of the shape {images.SPECTRUM_SHAPE}"
            raise self._mismatch(paths[0], given, "Leave out --preprocess fft, or use a blur scorer.")

        ignored: dict[str, list[Path]] = {}
        if None in self._wanted and preprocess != "fft":
            # The usual size settles the shape of the outputs, wherever an odd image sorts.
            with suppress(images.ImageError):
                self._pixels(images.of_usual_size(paths))

        def each() -> Iterator[tuple[Path, HostArray]]:
            for path in paths:
                try:
                    yield path, images.read_spectrum(path) if preprocess == "fft" else self._pixels(path)
                except images.ImageError as error:
                    on_bad(error)
                else:
                    for what in images.ignored_in(path, keeps_alpha=self._wanted[2:] == (4,)):
                        ignored.setdefault(what, []).append(path)

        for shape, alike in groupby(each(), lambda pair: pair[1].shape):
            while block := list(islice(alike, self._block_rows(paths[0], shape))):
                samples = np.array([sample for _, sample in block], self._type)
                yield Block(samples / 255 if preprocess == "unit" else samples, [path for path, _ in block])
        for what, found in ignored.items():
            others = f" and {len(found) - 3:,} more" if len(found) > 3 else ""
            tell(f"{', '.join(map(str, found[:3]))}{others}: {what}")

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
            raise images.ImageError(str(self._mismatch(path, f"has the shape {pixels.shape}", advice)))
        if None in self._wanted:
            self._need_usual_output(path, pixels.shape)
        return pixels

    def _need_usual_output(self, path: Path, shape: Shape) -> None:
        """Where the model takes any size, an image must still be large enough, and give outputs of the usual shape."""
        try:
            self._block_rows(path, shape)
        except ValueError as error:
            raise images.ImageError(str(error)) from None
        output = sample_of(network_for(self._layers, shape, edges=self._edges).output_shape)
        self._image_output = self._image_output or output
        if output != self._image_output:
            raise images.ImageError(
                f"{path} gives outputs of the shape {output}, and the other images {self._image_output}. Resize "
                "it, or predict each size apart."
            )
