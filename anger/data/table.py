"""Read CSV files with any common delimiter, title rows, empty rows and repeated headers."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from anger.errors import AngerError

MAX_ROWS = 1_000_000
_MAX_HEADER_LINE = 50
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class CsvRow:
    """One record of a CSV file.

    Attributes:
        line_number: The record's first line, counted from 1.
        cells: The non-blank cells, stripped, by lower-case column name.
        has_extra_cells: Whether it is longer than the header, so its cells may be misaligned.
    """

    line_number: int
    cells: dict[str, str]
    has_extra_cells: bool


@dataclass(frozen=True)
class CsvTable:
    """The lower-case column names, the non-empty records and the delimiter of a CSV file."""

    header: list[str]
    rows: list[CsvRow]
    delimiter: str


def read_table(path: Path, score_header: Callable[[list[str]], int]) -> CsvTable:
    """Read a UTF-8 CSV file.

    Args:
        path: The file.
        score_header: Rates the lower-case cells of a line as a header. The first line with the
            highest score is the header.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            first_lines = list(islice(file, _MAX_HEADER_LINE))
            header_index, delimiter = _find_header(first_lines, score_header)
            lines = chain(first_lines[header_index:], file)
            records = _iterate_records(path, lines, delimiter, header_index)
            header = _normalise_names(next(records, (0, []))[1])
            rows = [
                _create_row(line_number, header, cells)
                for line_number, cells in islice(records, MAX_ROWS + 1)
                if _normalise_names(cells) != header  # concatenated files repeat the header
            ]
            if len(rows) > MAX_ROWS or next(records, None):
                raise AngerError(f"{path}: has more than the limit of {MAX_ROWS:,} rows")
    except UnicodeDecodeError as error:
        raise AngerError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from error
    except OSError as error:
        raise AngerError(f"{path}: cannot be read ({error.strerror})") from error
    return CsvTable(header, rows, delimiter)


def _find_header(lines: list[str], score_header: Callable[[list[str]], int]) -> tuple[int, str]:
    def rank_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        names = _normalise_names(
            [cell.strip().strip('"') for cell in lines[index].split(delimiter)]
        )
        return score_header(names), -index, len(names)

    candidates = ((index, delimiter) for index in range(len(lines)) for delimiter in _DELIMITERS)
    return max(candidates, key=rank_candidate, default=(0, ","))


def _iterate_records(
    path: Path, lines: Iterator[str], delimiter: str, line_offset: int
) -> Iterator[tuple[int, list[str]]]:
    # Without `strict`, an unclosed quote would merge all following rows into one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = line_offset + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield line_number, cells
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise AngerError(
            f"{path} line {line_number}: a quote is misplaced or unclosed ({error})"
        ) from error


def _normalise_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _create_row(line_number: int, header: list[str], cells: list[str]) -> CsvRow:
    cells_by_name = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    return CsvRow(line_number, cells_by_name, has_extra_cells=any(cells[len(header) :]))
