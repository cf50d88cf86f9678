"""CSVs as people and spreadsheets save them."""

import tracemalloc

import pytest

from layerbench.models.tables import TableError, read_table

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
    "quoted": '"Größe","rate","cell"\n"1,760","0.5","lstm"\n"32","1.25","gru"\n'.encode(),
}


@pytest.fixture
def table_of(tmp_path):
    def read(content, names=()):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, names)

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
    with pytest.raises(TableError, match="2 columns named size"):
        table_of("Size,SIZE\n1,2\n").column("size")


def test_too_many_rows_and_too_long_a_line_are_refused(table_of, monkeypatch):
    with pytest.raises(TableError, match="more than 2 rows"):
        list(table_of("1\n2\n3\n").rows(limit=2))
    monkeypatch.setattr("layerbench.models.tables.rows.MAX_LINE_CHARACTERS", 100)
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
