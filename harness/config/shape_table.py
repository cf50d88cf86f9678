"""Reads a sweep's rows from a CSV of shapes."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerbench.conf.schema import WORKLOADS
from layerbench.harness.config.overrides import ALIASES, MAX_CASES
from layerbench.harness.errors import UsageError, nearest
from layerbench.harness.records.architecture import DERIVED_KEYS
from layerbench.harness.records.workloads import PAIRS
from layerbench.impls.files import expand_home
from layerbench.models.inputs.table_notes import swallowed_rows
from layerbench.models.inputs.tables import (
    DECIMAL_MARKS,
    SEPARATORS,
    AmbiguousError,
    CsvOptions,
    CsvRow,
    Table,
    TableError,
    plain_name,
    read_table,
)

CASE_KEYS = ("workload", "dtype", "mode")
"""A table may have these columns beside the workload's keys."""
REMARKS = ("", "name", "label", "id", "note", "notes", "comment", "comments", "remarks", "description", "source")
"""Columns that are ignored. Every other must be a key, or a misspelt key would silently be measured at its default."""
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
NUMBERS = (int, int | None, float)
DECIMAL_COMMA = re.compile(r"\d{1,9},00?")
TYPES = {
    name: {one.name: one.type for one in dataclasses.fields(schema) if one.name not in DERIVED_KEYS}
    for name, schema in WORKLOADS.items()
}
"""By workload, the type of each key that a table may set."""
KEYS = tuple(dict.fromkeys([*CASE_KEYS, *(key for types in TYPES.values() for key in types)]))
SPELLINGS = {plain_name(spelling): key for key in KEYS for spelling in (key, key.replace("_", ""), f"workload.{key}")}
SPELLINGS |= {plain_name(alias): key.removeprefix("workload.") for alias, key in ALIASES.items()}
"""Maps each accepted spelling of a column's name to its key."""
NUMBER_KEYS = {key for types in TYPES.values() for key, kind in types.items() if kind in NUMBERS}


@dataclass(frozen=True)
class RowOrigin:
    """Where a row and each of its cells are in the CSV, for messages. `fault` says why a cell cannot be read."""

    row: str = ""
    cells: Mapping[str, str] = field(default_factory=dict)
    fault: str = ""

    def locate(self, reason: str) -> str:
        """Prefix the reason why a case is invalid with the location of the cell that it is about."""
        place = self.cells.get(re.split("[=: ]", reason)[0], self.row)
        return f"{place}: {reason}" if place else reason


def _full(key: str) -> str:
    """The key as the command line spells it."""
    return key if key in CASE_KEYS else f"workload.{key}"


def _mapping(sweep: Mapping[str, Any]) -> dict[str, list[str]]:
    """Check `sweep.columns`, and return the column names for each key. A [down, across] pair may have two."""
    mapping = {}
    for name, given in sweep["columns"].items():
        key, columns = SPELLINGS.get(plain_name(name)), given if isinstance(given, list) else [given]
        if key is None:
            raise UsageError(
                f"{name} in sweep.columns is not a key of any workload. Write KEY:COLUMN, as in {{batch_size:batch}}."
            )
        if len(columns) != 1 and not (key in PAIRS and len(columns) == 2):
            raise UsageError(f"sweep.columns gives {name} {len(columns)} columns. Only {', '.join(PAIRS)} take two.")
        mapping[key] = list(map(str, columns))
    return mapping


def _find_columns(table: Table, mapping: Mapping[str, list[str]], ignore: Collection[str]) -> dict[str, list[int]]:
    """The index of each key's column, or of both columns for a pair."""
    if not table.columns:
        raise UsageError(f"{table.path} has no header. Add a row that names each column's key, such as batch_size.")
    found = {key: [table.column(name) for name in names] for key, names in mapping.items()}
    taken, passed = {index for own in found.values() for index in own}, {*map(plain_name, ignore), *REMARKS}
    for index, column in enumerate(table.columns):
        if index in taken or plain_name(column) in passed:
            continue
        key = SPELLINGS.get(plain_name(column))
        if key is None:
            close = nearest(plain_name(column), KEYS)
            guess = f"Did you mean {close}? " if close else ""
            raise UsageError(
                f"{table.path}: the column {column} is not a workload's key. {guess}"
                f"Rename it, map it with sweep.columns={{KEY:{column}}}, or pass it over with sweep.ignore=[{column}]."
            )
        if found.setdefault(key, [index]) != [index]:
            raise UsageError(f"{table.path} has two columns for {key}. Remove {column}, or list it in sweep.ignore.")
    if not found:
        raise UsageError(f"{table.path} has no column that is a key. Name its columns as the workload's keys.")
    return found


def _workload_of(table: Table, keys: Collection[str], named: Any) -> str:
    """The workload that is `named`, or else the first that has all these keys."""
    candidates = [named] if isinstance(named, str) and named in TYPES else list(TYPES)
    missing = {name: [key for key in keys if key not in (*TYPES[name], *CASE_KEYS)] for name in candidates}
    best = min(missing, key=lambda name: len(missing[name]))
    if missing[best]:
        raise UsageError(
            f"{table.path} has a column for {missing[best][0]}, which workload={best} lacks. Name another workload, "
            "add a column `workload`, or list the column in sweep.ignore."
        )
    return best


def _cell(table: Table, row: CsvRow, column: int, key: str, kind: Any, words: Mapping[str, Any]) -> Any:
    """Raises TableError for a cell that is not of the key's type. Its range is checked with the rest of the case."""
    text = row.cells[column]
    word = text.casefold()
    if word in words:
        return words[word]
    if not text or "${" in text or text == "???":
        what = f"{text[:40]!r} is not a value" if text else "the cell is empty"
        raise TableError(f"{table.where(row, column)}: {what}. Give {_full(key)} a plain value there.")
    if kind is bool:
        if word.removesuffix(".0") not in TRUTH:
            raise TableError(f"{table.where(row, column)}: {text[:40]!r} is not valid. Give true or false.")
        return TRUTH[word.removesuffix(".0")]
    decimal = table.options.decimal
    may_be_decimal = table.separator != "," if decimal == "auto" else decimal == "comma"
    if key in PAIRS and may_be_decimal and DECIMAL_COMMA.fullmatch(word):
        whole = word.partition(",")[0]
        # Only padding can be 0 across, and a spreadsheet that writes 1,0 for 1 does so in other columns too.
        read = [row.cells[place] for place in {column, *table.in_use}]
        alone = sum(bool(DECIMAL_COMMA.fullmatch(cell)) for cell in read) == 1
        if key == "padding" and int(whole) and alone and decimal == "auto":
            raise TableError(
                f"{table.where(row, column)}: {text} could be a number or a pair. Write {whole} or {whole}x0."
            )
        return int(whole)
    if key in (*PAIRS, "lengths") and re.fullmatch(r"[\[(]?\d{1,9}(\s*[x×,]\s*\d{1,9})+[\])]?", word):
        return [int(size) for size in re.findall(r"\d+", word)]
    if kind in NUMBERS or (key in PAIRS and not word.isalpha()):
        number = table.number(row, column)
        return int(number) if number.is_integer() and kind is not float else number
    return text if key in ("path", "weights") else plain_name(word)


def _read_row(
    table: Table,
    row: CsvRow,
    columns: Mapping[str, list[int]],
    workload: Any,
    words: Mapping[str, Any],
    pins: Collection[str],
) -> tuple[dict[str, Any], RowOrigin]:
    """The row's values, except for keys that the command line `pins`, and where each came from."""
    keys: dict[str, Any] = {}
    places, faults = {}, []
    # The workload is read first, since it determines the types of the other cells.
    for key, own in sorted(columns.items(), key=lambda item: item[0] != "workload"):
        types = TYPES.get(str(keys.get("workload", workload)), {})
        if _full(key) in pins and key != "workload":
            continue
        places[_full(key)] = table.where(row, own[0]) + "".join(f" or {table.columns[other]}" for other in own[1:])
        if key not in (*types, *CASE_KEYS):
            if types and row.cells[own[0]]:
                faults.append(f"{places[_full(key)]}: this row's workload has no {key}. Leave the cell empty.")
            continue
        try:
            cells = [_cell(table, row, column, key, types.get(key, str), words.get(key, {})) for column in own]
        except AmbiguousError:
            raise
        except TableError as error:
            cells = [row.cells[column] for column in own]
            faults.append(str(error))
        keys[_full(key)] = cells if len(own) > 1 else cells[0]
    origin = RowOrigin(f"{table.path}, row {row.number}", places, next(iter(faults), ""))
    # A list in a sweep's row is swept, so each value, which may itself be a pair, is wrapped in a list of one.
    return {key: [value] for key, value in keys.items()}, origin


def _words(sweep: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if not all(key in KEYS and isinstance(own, Mapping) for key, own in sweep["words"].items()):
        raise UsageError("sweep.words is not valid. Write it as {cell:{vanilla:relu}}.")
    return {key: {str(word).casefold(): value for word, value in own.items()} for key, own in sweep["words"].items()}


def _options(sweep: Mapping[str, Any]) -> CsvOptions:
    for key, choices in (("separator", SEPARATORS), ("decimal", DECIMAL_MARKS)):
        if sweep[key] not in ("auto", *choices):
            raise UsageError(f"sweep.{key}={sweep[key]} is not valid. Use one of auto, {', '.join(choices)}.")
    return CsvOptions(sweep["header"], sweep["separator"], sweep["decimal"], "sweep.")


def table_rows(
    sweep: Mapping[str, Any], axes: Mapping[str, Any], pins: Mapping[str, Any]
) -> list[tuple[dict[str, Any], RowOrigin]]:
    """The rows of the sweep's CSV, if any. A bad cell makes its row invalid, and a bad header raises UsageError."""
    if sweep.get("path") is None:
        return []
    if not sweep["path"]:
        raise UsageError("This sweep measures the shapes in a CSV. Add sweep.path=FILE.")
    mapping, words, named = _mapping(sweep), _words(sweep), pins.get("workload", axes.get("workload"))
    try:
        names = [*SPELLINGS, *(name for names in mapping.values() for name in names)]
        table = read_table(expand_home(sweep["path"]), names, _options(sweep))
        columns = _find_columns(table, mapping, sweep["ignore"])
        # A pair such as 3,5 says nothing of the decimal mark.
        numbers = [own[0] for key, own in columns.items() if key in NUMBER_KEYS and _full(key) not in pins]
        table = dataclasses.replace(table, in_use=numbers)
        workload = None if "workload" in columns else _workload_of(table, columns, named)
        rows = [_read_row(table, row, columns, workload, words, pins) for row in table.rows(MAX_CASES)]
    except TableError as error:
        raise UsageError(str(error)) from None
    if note := next(filter(None, (swallowed_rows(table, row) for row in table.all_rows())), None):
        warnings.warn(note, stacklevel=2)
    inferred = {"workload": [workload]} if workload and not named else {}
    return [(inferred | keys, origin) for keys, origin in rows]
