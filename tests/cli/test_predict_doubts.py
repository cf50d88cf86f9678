"""`layerbench predict` on inputs that can be read in two ways, or that it reads otherwise than a viewer does."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from layerbench.impls.layers import RNN, Conv2D, Dense, LastStep
from layerbench.models import runtime
from layerbench.models.inputs import input_files
from layerbench.models.model import Model
from support.keras_files import layer, sequential, write_h5

LENGTHS = [4, 2, 1, 3, 2]


@pytest.fixture(autouse=True)
def _small_blocks(_in_a_fresh_folder, monkeypatch):
    monkeypatch.setattr(input_files, "BLOCK_ROWS", 2)
    monkeypatch.setattr(runtime, "has_gpu", lambda: False)


def unchanged(*shape):
    return write_h5("same.h5", sequential(shape, layer("Dropout", "same", rate=0.5)), {})


@pytest.fixture
def predict(layerbench):
    def run(text, width, *options):
        Path("x.csv").write_text(text)
        return layerbench("predict", unchanged(width), "x.csv", *options)

    return run


def test_an_open_decimal_mark_exits_with_2_and_the_option_settles_it(predict):
    text = "a;b;c\n950;1,500;2,500\n"
    result = predict(text, 3)
    assert result.code == 2 and "row 2, column b: the mark in 1,500" in result.err
    assert predict(text, 3, "--decimal=point").out.split() == ["950.0", "1500.0", "2500.0"]


def test_a_decimal_point_that_is_only_assumed_is_pointed_out_until_a_cell_or_the_option_settles_it(predict):
    text = 'a,b\n7,"1,125"\n'
    assert "row 2, column b: 1,125 was read as 1125. Add --decimal=comma if it is 1.125" in predict(text, 2).err
    assert predict(text, 2, "--decimal=point").err == predict(text + "8,0.5\n", 2).err == ""


@pytest.mark.parametrize("names", ["2021,2022,2023", "400.5,450.5,500.5", "7,3,5", "1,2,3"])
def test_a_header_of_numbers_is_pointed_out_until_the_option_settles_it(predict, names):
    text = f"{names}\n4.5,5.5,6.5\n1.5,0.5,2.5\n"
    assert f"row 1 ({names.replace(',', ', ')}) was read as data" in predict(text, 3).err
    for header, samples in (("true", 2), ("false", 3)):
        result = predict(text, 3, "--header", header)
        assert (result.err, result.out.count("\n")) == ("", samples)


def test_an_interrupt_leaves_no_partial_output(predict, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(input_files, "doubts", interrupt)
    assert predict("1\n2\n3\n", 1, "-o", "y.csv").code == 130
    assert not [path for path in Path().iterdir() if path.suffix == ".partial" or path.name == "y.csv"]


def test_a_plain_table_of_numbers_gets_no_note(predict):
    rows = np.random.default_rng(0).normal(size=(10, 3))
    assert predict("".join(",".join(map(str, row)) + "\n" for row in rows) + "\n\n", 3).err == ""


@pytest.mark.parametrize(
    ("text", "width", "named"),
    [
        ("#VALUE!\n2\n3\n", 1, "#VALUE!"),
        ("#DIV/0!,#REF!\n2,3\n", 2, "#DIV/0!"),
        ("#N/D\n2\n3\n", 1, "#N/D"),
        ("$1.50,5%\n2,3\n", 2, "$1.50"),
        ("a,b,c\n1,2,3\n,,\n", 3, "left out (row 3)"),
        ('a\n1\n""\n', 1, "left out (row 3)"),
    ],
)
def test_a_spoilt_first_or_last_row_is_named(predict, text, width, named):
    assert named in predict(text, width).err


@pytest.mark.parametrize(("orientation", "alpha", "note"), [(3, 255, "EXIF"), (1, 0, "transparency"), (1, 255, None)])
def test_a_rotation_or_transparency_that_is_ignored_gets_a_warning(layerbench, orientation, alpha, note):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.new("RGBA", (2, 2), (0, 0, 0, alpha))
    (image.convert("RGB") if note == "EXIF" else image).save(name := "a.jpg" if note == "EXIF" else "a.png", exif=exif)
    result = layerbench("predict", unchanged(2, 2, 3), name, "--preprocess", "unit")
    assert result.code == 0 and (name in result.err and note in result.err if note else not result.err)


@pytest.mark.parametrize("odd_size", [1, 5])
@pytest.mark.parametrize("any_size", [False, True])
def test_an_image_of_another_size_is_named_and_the_rest_are_scored(layerbench, any_size, odd_size):
    for name, size in (("a.png", odd_size), ("b.png", 3), ("c.png", 3)):
        Image.new("RGB", (size, size)).save(name)
    Model([Conv2D(1, 2)], input_shape=(3, 3, 3)).save("conv.safetensors")
    result = layerbench("predict", "conv.safetensors" if any_size else unchanged(3, 3, 3), ".", "-o", "y.csv")
    assert result.code == 2 and "a.png" in result.err
    assert [line.split(",")[0] for line in Path("y.csv").read_text().splitlines()] == ["file", "b.png", "c.png"]


@pytest.fixture
def expected():
    """The outputs of a model that was trained with lengths, for x.npy and x.csv, whose padding is not a number."""
    x = np.random.default_rng(0).normal(size=(5, 4, 2))
    model = Model([RNN("gru", 3), LastStep(), Dense(1)], time_major=False)
    model.fit(x, np.ones(5), lengths=LENGTHS, progress=False)
    model.save("model.safetensors")
    np.save("whole.npy", x)
    x[np.arange(4) >= np.array(LENGTHS)[:, None]] = np.nan
    np.save("x.npy", x)
    np.savetxt("x.csv", x.reshape(5, 8), delimiter=",")
    return model.predict(x, lengths=LENGTHS)


@pytest.mark.parametrize(("inputs", "lengths"), [("x.npy", "lengths.csv"), ("x.csv", "lengths.npy")])
def test_with_lengths_the_padding_is_never_read(layerbench, expected, inputs, lengths):
    np.save("lengths.npy", LENGTHS)
    Path("lengths.csv").write_text("id,length\n" + "".join(f"s,{length}\n" for length in LENGTHS))
    result = layerbench("predict", "model.safetensors", inputs, "--lengths", lengths, "-o", "y.npy")
    assert (result.code, result.err) == (0, "")
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-6)


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize("lengths", [[2, 2, 4], [1, 3, 1]])
def test_padding_may_be_blank_in_most_rows_of_a_csv_without_a_header(layerbench, steps, lengths):
    model = Model([RNN("gru", 3), LastStep()], input_shape=(steps, 2), time_major=False)
    model.save("model.safetensors")
    x = np.random.default_rng(0).random((3, 4, 2))
    rows = (",".join(map(str, one[:n].ravel())) + ",," * (4 - n) for one, n in zip(x, lengths, strict=True))
    Path("x.csv").write_text("\n".join(rows))
    np.save("lengths.npy", lengths)
    result = layerbench("predict", "model.safetensors", "x.csv", "--lengths", "lengths.npy", "-o", "y.npy")
    assert result.code == 0, result
    np.testing.assert_allclose(np.load("y.npy"), model.predict(x, lengths=lengths), atol=1e-6)


def test_a_model_trained_with_lengths_warns_once_without_them(layerbench, expected):
    Model.load("model.safetensors").save("again.safetensors")
    assert layerbench("predict", "again.safetensors", "whole.npy").err.count("add --lengths") == 1


@pytest.mark.parametrize(("last", "warned"), [(0, True), (1, False)])
def test_a_model_that_does_not_record_lengths_warns_of_zeros_at_the_end(layerbench, last, warned):
    Model([RNN("gru", 3), LastStep()], input_shape=(2, 1), time_major=False).save("model.safetensors")
    np.save("x.npy", [[[1], [1]], [[1], [last]]])
    assert ("--lengths" in layerbench("predict", "model.safetensors", "x.npy").err) == warned


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [([1] * 4, "only 4 lengths"), ([1] * 6, "6 lengths for 5"), ([1, 1, 5, 1, 1], "sample 3 the length 5")],
)
def test_lengths_that_do_not_fit_leave_no_output(layerbench, expected, lengths, cause):
    np.save("lengths.npy", lengths)
    result = layerbench("predict", "model.safetensors", "whole.npy", "--lengths", "lengths.npy", "-o", "y.npy")
    assert result.code == 2 and cause in result.err and not Path("y.npy").exists()
