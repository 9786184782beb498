"""Names in a CSV file that stay text when a spreadsheet opens it.

A spreadsheet runs a cell such as `=1+1`, and turns `007` into 7 and `3-4` into a date. Quotes prevent neither, but an
apostrophe in front does. Only such names get one, so that every other name reads back as it is.
"""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_FORMULA = r"\s*[=+\-@＝＋－＠]|[\t\r]"
_NUMBER_OR_TIME = r"\s*[$€£(]?[.,]?\d[\d\s.,:/\-]*(?:e[+\-]?\d+|[ap]m)?\s*[%$€)]?$"
_DATE = rf"(?:{_MONTH}[\s./\-]*\d[\d\s,./\-]*|\d{{1,2}}[\s./\-]*{_MONTH}[\d\s./\-]*)$"
# It also matches after any apostrophes, so that a name which has its own is told from one that was given one.
_WOULD_CHANGE = re.compile(rf"'*(?:{_FORMULA}|{_NUMBER_OR_TIME}|{_DATE})", re.IGNORECASE)
_PLAIN_INTEGER = re.compile(r"'*(?:0|[1-9][0-9]{0,10})")  # A spreadsheet shows and saves these as they are.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_csv(file: Path, tables: Iterable[pa.Table], is_ascii: bool) -> None:
    """Writes the tables, which have the same columns, one after another. `is_ascii` is about all their text."""
    with file.open("wb") as stream:
        # Without this mark Excel misreads UTF-8. Simple readers trip over it, so plain text goes without.
        if not is_ascii:
            stream.write(codecs.BOM_UTF8)
        for number, table in enumerate(tables):
            records = list(zip(*map(_cells, table.columns), strict=True))
            if number == 0:
                records.insert(0, tuple(map(as_text_cell, table.column_names)))
            stream.write("".join(f"{','.join(record)}\n" for record in records).encode())


def _cells(column: pa.ChunkedArray) -> list[str]:
    cells = pc.fill_null(pc.cast(column, pa.string()), "").to_pylist()  # A number gets the fewest digits that it needs.
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return list(map(as_text_cell, cells)) if is_text else cells


def as_text_cell(name: str) -> str:
    """The name as one cell of a line, with an apostrophe and with quotes where it needs them."""
    if _needs_apostrophe(name):
        name = f"'{name}"
    if _NEEDS_QUOTES.search(name):
        escaped = name.replace('"', '""')
        return f'"{escaped}"'
    return name


def without_apostrophe(cell: str) -> str:
    """The name that `as_text_cell` was given, from the cell as a CSV reader returns it."""
    return cell.removeprefix("'") if _needs_apostrophe(cell) else cell


def _needs_apostrophe(name: str) -> bool:
    return bool(_WOULD_CHANGE.match(name)) and not _PLAIN_INTEGER.fullmatch(name)
