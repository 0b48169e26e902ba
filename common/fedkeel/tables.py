"""Tables as spreadsheets save them: UTF-8, with commas, semicolons or tabs."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedkeel.errors import UserError, nearest
from fedkeel.names import name_key
from fedkeel.tensors import Array

MAX_BYTES = 1 << 30
_HEADER_WITHIN = 20  # Rows, so that a title may stand above it.
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")
_TRUTH = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: str | Path, columns: Sequence[str]) -> Array:
    """These columns of a CSV file, as float32 of shape (rows, columns).

    Names match whatever their case. A cell that is no number is named in a UserError.
    """
    return Table.read(Path(path), columns[0]).numbers(columns)


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    delimiter: str

    @classmethod
    def read(cls, path: Path, known: str) -> "Table":
        """The header is the first row that holds the column `known`."""
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over 1 GiB; split it, or stream it from an app")
        try:
            text = path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        seen: list[str] = []
        for delimiter in ",;\t":
            rows = _rows(path, text, delimiter)
            if header := _header(rows, known, seen):
                return cls(path, header, list(rows), delimiter)
        raise _no_column(path, known, seen)

    def __post_init__(self) -> None:
        width = max(at for at, name in enumerate(self.header) if name) + 1
        for line, cells in self.rows:
            if any(cells[width:]):
                raise UserError(
                    f"{self.path}, line {line}, has more cells than the header; "
                    f"put quotes around any cell that holds {self.delimiter!r}"
                )

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            places.setdefault(name_key(name), []).append(at)
        return places

    def texts(self, column: str) -> list[str]:
        places = self._places.get(name_key(column))
        if not places:
            raise _no_column(self.path, column, self.header)
        if len(places) > 1:
            raise UserError(f"{self.path} has two columns called {column!r}; rename one")
        (place,) = places
        for line, cells in self.rows:
            if not any(cells[place : place + 1]):
                raise UserError(
                    f"{self.path}, line {line}, has no {column!r}; fill it in, or remove the row"
                )
        return [row.cells[place] for row in self.rows]

    def numbers(self, columns: Sequence[str]) -> Array:
        cells = [self.texts(column) for column in columns]
        # Spreadsheets turn to semicolons where the comma is the decimal mark.
        dotted = any("." in cell for column in cells for cell in column)
        mark = "," if self.delimiter == ";" and not dotted else "."
        values = np.empty((len(self.rows), len(columns)), np.float32)
        for place, (column, texts) in enumerate(zip(columns, cells, strict=True)):
            for index, text in enumerate(texts):
                if (value := _number(text.lower().replace(mark, "."))) is None:
                    raise UserError(
                        f"{self.path}, line {self.rows[index].line}: {column!r} is {text!r:.60}, "
                        "which is not a plain number; write it like -1234.5, or leave that "
                        "column out"
                    )
                values[index, place] = value
        return values


def _header(rows: Iterator[Row], known: str, seen: list[str]) -> list[str] | None:
    with suppress(UserError):  # Under the wrong delimiter, quotes stand in the wrong places.
        for row in itertools.islice(rows, _HEADER_WITHIN):
            if name_key(known) in map(name_key, row.cells):
                return row.cells
            seen += row.cells
    return None


def _number(text: str) -> float | None:
    if _NUMBER.fullmatch(text) and abs(value := float(text)) <= _LARGEST:
        return value
    return _TRUTH.get(text)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Those that hold anything."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(reader.line_num, stripped)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _no_column(path: Path, column: str, found: Sequence[str]) -> UserError:
    guess = nearest(column, (name for name in found if len(name) < 200))
    cure = (
        f"did you mean {guess!r}?" if guess else "add a header row with it, and save as CSV UTF-8"
    )
    return UserError(f"{path} has no column called {column!r}; {cure}")
