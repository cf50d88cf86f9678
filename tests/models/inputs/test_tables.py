"""CSVs as people and spreadsheets save them."""

import tracemalloc

import pytest

from layerbench.models.inputs.table_notes import doubts
from layerbench.models.inputs.tables import AmbiguousError, CsvOptions, TableError, read_table

CLEAN = "Größe,rate,cell\n1760,0.5,lstm\n32,1.25,gru\n"
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "semicolons": "Größe;rate;cell\n1.760;0,5;lstm\n32;1,25;gru\n".encode(),
    "sep line": "sep=;\nGröße;rate;cell\n1760;0.5;lstm\n32;1.25;gru".encode(),
    "title": f"Shapes, from March\nExported,2024\n\n{CLEAN}".encode(),
    "padded": "Shapes,,,\n,,,\n GRÖSSE , Rate ,cell,\n\n 1760 , 0.5, lstm,\n,,,\n32,1.25,gru,\n\n".encode(),
    "code fence": f"```csv\n{CLEAN}```\n".encode(),
    "quoted": '"Größe","rate","cell"\n"1,760","0.5","lstm"\n"32","1.25","gru"\n'.encode(),
}


@pytest.fixture
def table_of(tmp_path):
    def read(content, names=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, names, CsvOptions(**options, prefix="--"))

    return read


def numbers(table, columns=None):
    return [[table.number(row, column) for column in columns or range(table.width)] for row in table.rows()]


@pytest.mark.parametrize("names", [(), ("rate",)])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(table_of, form, names):
    table = table_of(SAVED[form], names)
    assert numbers(table, [table.column("größe"), table.column("RATE")]) == [[1760, 0.5], [32, 1.25]]
    assert [row.cells[table.column("cell")] for row in table.rows()] == ["lstm", "gru"]


@pytest.mark.parametrize(
    ("text", "columns", "values"),
    [
        ("1,2\n3,4\n", (), [[1, 2], [3, 4]]),
        ("My inputs\n\n1;2,5\n3;4\n", (), [[1, 2.5], [3, 4]]),
        ("0,1\n0.5,1.5\n", ("0", "1"), [[0.5, 1.5]]),
        ("0,1\n2,3\n", (), [[0, 1], [2, 3]]),
        ("value\n1,5\n2,25\n", ("value",), [[1.5], [2.25]]),
        ("7\n", (), [[7]]),
        ("1 2.5\n3 4\n", (), [[1, 2.5], [3, 4]]),
        ("value\n1 760\n12 000\n", ("value",), [[1760], [12000]]),
    ],
)
def test_a_header_is_told_from_a_row_of_numbers(table_of, text, columns, values):
    table = table_of(text, ["value"])
    assert (table.columns, numbers(table)) == (columns, values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\na,b\n1,2\n\n3,x\n", "row 6, column b: 'x' is not a finite number"),
        ("a,b\n1,2\n3\n", "row 3, column b: the cell is empty"),
        ("1,x\n2,3\n", "row 1, column 2: 'x'"),
        ("a\nnan\n1\n", "row 2, column a: 'nan'"),
        ("a,b\n1,2\n3,4,5\n", "row 3 has 3 cells"),
        ("a;b\n1.760;2\n", "row 2, column a: the mark in 1.760"),
        ('a,b\n1.5,2.5\n3.5,"1,5"\n', "row 3, column b"),
        ("a,b\n0,1\nTotal,1\n", "row 3 sums up"),
        ("a,b\n", "no rows of data"),
        ("", "no rows of data"),
        (b"PK\3\4\0\0", "save the sheet as CSV"),
        ('a,b\n1,"2\n' + "3,4\n" * 40_000, "unclosed quote"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_is_named_by_row_and_column(table_of, content, message):
    with pytest.raises(TableError, match=message):
        numbers(table_of(content))


def test_a_missing_or_repeated_column_is_refused(table_of):
    with pytest.raises(TableError, match="Did you mean Sunspots"):
        table_of("Month,Sunspots\n1749-01,58\n").column("Sunspot")
    with pytest.raises(TableError, match="split wrongly, set --separator"):
        table_of("day,price,tags\n1,2,a;b\n2,3,c;d\n3,4,e;f\n").column("price")
    with pytest.raises(TableError, match="save the file as UTF-8"):
        table_of("Дата;Цена\n1;2\n".encode("cp1251")).column("Цена")
    with pytest.raises(TableError, match="2 columns named size"):
        table_of("Size,SIZE\n1,2\n").column("size")


def test_too_many_rows_and_too_long_a_line_are_refused(table_of, monkeypatch):
    with pytest.raises(TableError, match="more than 2 rows"):
        list(table_of("1\n2\n3\n").rows(limit=2))
    monkeypatch.setattr("layerbench.models.inputs.tables.rows.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(TableError, match="more than 100 characters"):
        table_of("1," * 100)


def test_streaming_ten_times_the_rows_takes_no_more_memory(table_of):
    def peak(rows):
        table = table_of("a,b\n" + "1.5,2.5\n" * rows)
        tracemalloc.start()
        try:
            assert sum(table.number(row, 0) for row in table.rows()) == 1.5 * rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 1.5 * peak(2_000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\n<!DOCTYPE html>\n<html>\n", "web page"), ("version https://git-lfs.github.com/spec/v1\nsize 1\n", "Git LFS")],
)
def test_what_a_download_gives_in_place_of_a_csv_is_named(tmp_path, text, cause):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(TableError, match=cause):
        read_table(tmp_path / "data.csv")


@pytest.mark.parametrize(
    ("text", "names", "place", "comma_is_decimal"),
    [
        ('sales\n950\n"1,500"\n"2,500"\n', (), "row 3, column sales: the mark in 1,500", [[950], [1.5], [2.5]]),
        ("sales\n950\n1,500\n", ["sales"], "row 3, column sales", [[950], [1.5]]),
        ("950\n1.500\n", (), "row 2, column 1", [[950], [1500]]),
        ("a;b;c\n950;1,500;2,500\n", (), "row 2, column b: the mark in 1,500", [[950, 1.5, 2.5]]),
        ("a\tb\tc\n950\t1.500\t2.500\n", (), "row 2, column b: the mark in 1.500", [[950, 1500, 2500]]),
        ("a|b\n1|-1.500\n", (), "row 2, column b", [[1, -1500]]),
        ("Monat;v\n01.2000;1,000\n02.2000;1,125\n", ["v"], "row 2, column v", [[1], [1.125]]),
    ],
)
def test_a_mark_that_could_be_for_thousands_needs_the_option(table_of, text, names, place, comma_is_decimal):
    table = table_of(text, names)
    with pytest.raises(AmbiguousError, match=f"{place}.*--decimal=comma"):
        numbers(table, table.in_use)
    assert numbers(table_of(text, names, decimal="comma"), table.in_use) == comma_is_decimal


def test_cells_that_disagree_on_the_mark_settle_nothing(table_of):
    with pytest.raises(AmbiguousError, match="row 4"):
        numbers(table_of("a;b\n1;1,5\n2;2.5\n3;1,500\n"))


def test_only_the_column_being_read_sets_the_mark(table_of):
    rows = "".join(f"{month:02}.2000;1,{month}\n" for month in range(1, 10))
    assert numbers(table_of(f"Monat;v\n{rows}", ["v"]), [1]) == [[1 + month / 10] for month in range(1, 10)]


def test_a_semicolon_in_a_note_is_no_separator(table_of):
    assert table_of('a,note\n"1"\n"2"\n"3",fast; odd\n', ["a"]).columns == ("a", "note")


def test_rows_that_an_open_quote_swallows_are_named(table_of):
    table = table_of('day,price,note\n1,2,\n2,3,"as above\n3,4,\n', ["price"])
    assert any("row 3 has a quoted cell of several lines" in note for note in doubts(table, table.in_use))


def test_a_cell_far_down_settles_the_mark(table_of):
    assert numbers(table_of("a;b\n" + "1;1,500\n" * 500 + "1;0,5\n"))[0] == [1, 1.5]


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("255 128 100\n200 200 200\n", {}, [[255, 128, 100], [200, 200, 200]]),
        ("r g b\n255 128 100\n", {}, [[255, 128, 100]]),
        ("1 760\n12 000\n", {}, [[1760], [12000]]),
        ("sales\n1 760\n2 500\n", {}, [[1760], [2500]]),
        ("1 760\n2 500\n", {"separator": "semicolon"}, [[1760], [2500]]),
        ("1,5\n2,25\n", {"decimal": "comma"}, [[1.5], [2.25]]),
        ("1,5 2\n3 4,5\n", {"separator": "space"}, [[1.5, 2], [3, 4.5]]),
        ("a;b\n1 878,390;4'984,827\n", {}, [[1878.39, 4984.827]]),
        ("1’234.5\n3\n", {}, [[1234.5], [3]]),
        ("1.500,2.250\n", {}, [[1.5, 2.25]]),
        ('sales\n950\n"1,500"\n', {"decimal": "point"}, [[950], [1500]]),
        ("2021,2022\n4.5,5.5\n", {"header": True}, [[4.5, 5.5]]),
        ("0,1\n0.5,1.5\n", {"header": False}, [[0, 1], [0.5, 1.5]]),
    ],
)
def test_columns_are_split_as_the_file_or_an_option_says(table_of, text, options, values):
    assert numbers(table_of(text, **options)) == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["×", "€ °C", "µs"])
def test_one_unusual_letter_is_enough_to_tell_the_encoding(table_of, name, encoding):
    assert table_of(f"{name},b\n1,2\n".encode(encoding)).columns == (name, "b")


@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_is_not_judged_by_half_a_character(table_of, shift):
    assert table_of(f"温度,{'b' * shift}c\n" + "1,温度温度温度\n" * 60_000).columns[0] == "温度"
