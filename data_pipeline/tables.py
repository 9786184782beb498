"""CSV, TSV, JSON Lines and Parquet as people save them, read as columns of text with the roles that a caller names."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.stores import open_file

TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")
_SEPARATORS = ",;\t|"
_HEAD_LINES = 100
_BLOCK = 2**22

Columns = dict[str, pa.Array]
Roles = Mapping[str, Sequence[str]]  # each role's column names, the best first, in lower case without punctuation


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_columns(names: Sequence[str], roles: Roles) -> dict[str, int]:
    plains = list(map(plain, names))
    found = {role: next((plains.index(n) for n in known if n in plains), None) for role, known in roles.items()}
    return {role: place for role, place in found.items() if place is not None}


@dataclass(frozen=True)
class Table:
    location: str
    roles: Roles
    required: Sequence[str]
    # For a text file with no header: the roles' places, if these cells are clearly data.
    headless: Callable[[list[str]], dict[str, int] | None] = lambda cells: None

    def batches(self) -> Iterator[Columns]:
        """Trimmed text, with "" for a missing value. Empty rows and repeats of the header are left out."""
        for batch in self._batches():
            columns = {role: self._as_text(role, column) for role, column in batch.items()}
            yield _filtered(columns, _any(pc.not_equal(column, "") for column in columns.values()))

    def complete_batches(self) -> Iterator[Columns]:
        """As `batches`, where every row must have the required values."""
        for columns in self.batches():
            for role in self.required:
                if (row := pc.index(columns[role], "").as_py()) >= 0:
                    values = [column[row].as_py() for column in columns.values()]
                    raise UserError(f"{self.where(*values)} has no {role}. Fill it in, or remove the row.")
            yield columns

    def where(self, *values: str) -> str:
        """Names the first row with these values, "" standing for an empty cell. For errors, since it is slow."""
        if not self.location.lower().endswith(".parquet"):
            for number, line in enumerate(self._lines(), 1):
                cells = [cell.strip(' "\r\n{}') for cell in re.split(r'[,;\t|]|":', line.replace("null", ""))]
                if all(value in cells or (re.search(r"[,;|\\]", value) and value in line) for value in values):
                    return f"{self.location}, line {number},"
        return f"{self.location}, in the row with {', '.join(map(repr, values))},"

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(open_file(self.location), "utf-8-sig", newline="") as text:
            try:
                yield from text
            except UnicodeDecodeError as error:
                raise UserError(f"{self.location} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None

    def _batches(self) -> Iterator[Columns]:
        name = self.location.lower()
        read = self._json if name.endswith((".jsonl", ".ndjson")) else self._csv
        try:
            yield from self._parquet() if name.endswith(".parquet") else read()
        except (pa.ArrowInvalid, csv.Error) as error:
            raise UserError(f"Cannot read {self.location}: {error}") from None

    def _as_text(self, role: str, column: Any) -> Any:
        if pa.types.is_nested(column.type):
            raise UserError(f"{self.location}: the {role} column holds {column.type}, not one value for each row.")
        return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))

    def _match(self, names: Sequence[str]) -> dict[str, int]:
        found = find_columns(names, self.roles)
        if absent := [role for role in self.required if role not in found]:
            present = ", ".join(map(repr, names[:8])) or "nothing"
            raise UserError(
                f"{self.location} has no column for the {absent[0]}; it has {present}. "
                f"Call it {' or '.join(self.roles[absent[0]][:3])}."
            )
        plains = list(map(plain, names))
        if twice := [names[place] for place in found.values() if plains.count(plains[place]) > 1]:
            raise UserError(f"{self.location} has two columns called {twice[0]!r}. Rename or remove one.")
        return found

    def _parquet(self) -> Iterator[Columns]:
        with open_file(self.location) as stream:
            file = pq.ParquetFile(stream)
            names = {role: file.schema_arrow.names[at] for role, at in self._match(file.schema_arrow.names).items()}
            for batch in file.iter_batches(2**17, columns=list(names.values())):
                yield {role: batch[name] for role, name in names.items()}

    def _json(self) -> Iterator[Columns]:
        records = self._records()
        head = list(islice(records, _HEAD_LINES))
        keys = list(dict.fromkeys(key for record in head for key in record))
        names = {role: keys[at] for role, at in self._match(keys).items()}
        while head:
            values = {role: [record.get(name) for record in head] for role, name in names.items()}
            yield {role: self._json_column(column) for role, column in values.items()}
            head = list(islice(records, 2**15))
            if len(names) < len(self.roles):  # an optional key may first appear late
                keys = list({key for record in head for key in record})
                names = {role: keys[at] for role, at in find_columns(keys, self.roles).items()} | names

    @staticmethod
    def _json_column(values: list[Any]) -> pa.Array:
        try:
            return pa.array(values)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers among text
            return pa.array([None if value is None else str(value) for value in values])

    def _records(self) -> Iterator[dict[str, Any]]:
        decode = json.JSONDecoder().decode
        for number, line in enumerate(self._lines(), 1):
            try:
                record = None if line.isspace() else decode(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{self.location}, line {number}, is not JSON: {error.msg}.") from None
            if isinstance(record, dict):
                yield record
            elif record is not None:
                raise UserError(f"{self.location}, line {number}, is not a JSON object.")

    def _header(self) -> tuple[int, str, list[str], dict[str, int]]:
        """The lines before the data, the separator, the header's cells if there is one, and the roles' places."""
        head = list(islice(self._lines(), _HEAD_LINES))
        for number, line in enumerate(head):
            splits = {x: next(csv.reader([line], delimiter=x, skipinitialspace=True), []) for x in _SEPARATORS}
            for separator, cells in sorted(splits.items(), key=lambda item: -len(item[1])):
                if set(self.required) <= set(find_columns(cells, self.roles)):
                    return number + 1, separator, cells, self._match(cells)
            for separator, cells in sorted(splits.items(), key=lambda item: -len(item[1])):
                if not any(earlier.strip(_SEPARATORS + " \r\n") for earlier in head[:number]) and (
                    places := self.headless(cells)
                ):
                    return number, separator, [""] * len(cells), places
        widest = max(
            ([cell.strip() for cell in line.split(x)] for line in head for x in _SEPARATORS), key=len, default=[]
        )
        self._match(widest)
        raise UserError(f"Cannot find the header of {self.location} in its first {_HEAD_LINES} lines.")

    def _csv(self) -> Iterator[Columns]:
        skip, separator, header, places = self._header()
        rows = csv.reader(islice(self._lines(), skip, None), delimiter=separator, skipinitialspace=True)
        names, done = [str(number) for number in range(len(header))], 0

        def without_header(columns: Columns) -> Columns:
            """Files that were joined repeat it."""
            differs = (pc.not_equal(column, header[places[role]]) for role, column in columns.items())
            return _filtered(columns, _any(differs))

        try:
            with open_file(self.location) as stream:
                for batch in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(skip_rows=skip, column_names=names, block_size=_BLOCK, use_threads=False),
                    pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(names, pa.string()),
                        include_columns=[str(n) for n in places.values()],
                    ),
                ):
                    columns = {role: batch[str(place)] for role, place in places.items()}
                    if pc.any(_any(pc.starts_with(column, ' "') for column in columns.values())).as_py():
                        break  # quotes after a space, which Arrow takes for text
                    yield without_header(columns)
                    done += len(batch)
                else:
                    return
        except pa.ArrowInvalid:
            pass
        # Arrow is ten times as fast, but takes no ragged rows and names no lines.
        remaining = islice(filter(None, rows), done, None)
        while part := [self._padded(cells, len(header), skip + rows.line_num) for cells in islice(remaining, 2**15)]:
            yield without_header({role: pa.array([cells[at] for cells in part]) for role, at in places.items()})

    def _padded(self, cells: list[str], width: int, line: int) -> list[str]:
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{self.location}, line {line}, has {len(cells)} cells where the first row has {width}. "
                "Put quotes around a value that contains the separator."
            )
        return cells + [""] * (width - len(cells))


def _filtered(columns: Columns, keep: pa.Array) -> Columns:
    return columns if pc.all(keep).as_py() else {role: column.filter(keep) for role, column in columns.items()}


def _any(masks: Iterator[pa.Array]) -> pa.Array:
    result = next(masks)
    for mask in masks:
        result = pc.or_(result, mask)
    return result
