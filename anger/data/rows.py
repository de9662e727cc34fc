"""Parse the cells of a manifest's rows into utterances."""

import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote_to_bytes

from anger.audio.track import MAX_HOURS
from anger.data.columns import LABEL_FIELDS, TIME_FIELDS, get_units_per_second, resolve_columns
from anger.data.labels import SPREADSHEET_ERROR, canonicalise_text, is_positive_label
from anger.data.table import CsvRow, CsvTable
from anger.data.utterance import Utterance
from anger.errors import AngerError

# What R, pandas, databases, spreadsheets and people write for a missing value.
_MISSING_LABELS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "-", "–", "—", "?"}
_MISSING_VALUES = _MISSING_LABELS | {"none", "unknown", "unk", "missing", "n.a.", "nat", ".", "--"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_CLOCK_TIME = re.compile(r"(?:(\d{1,3}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MAX_DURATION_ERROR_SECONDS = 1.0


class RowParser:
    """Parses the rows of one manifest.

    Args:
        table: The manifest's content.
        directory: The directory that relative audio paths start from.
        corpus: The value of `Utterance.corpus`.
        positive_labels: The result of `parse_positive_labels`.
        label_column: The column of the labels, if it is not the usual one.
    """

    def __init__(
        self,
        table: CsvTable,
        directory: Path,
        corpus: str,
        positive_labels: set[str],
        label_column: str | None = None,
    ) -> None:
        self.directory, self.corpus, self.positive_labels = directory, corpus, positive_labels
        self.columns = resolve_columns(table.header, label_column)
        self.extra_columns = [
            name
            for name in dict.fromkeys(table.header)
            if name and name not in self.columns.values()
        ]
        self.units_per_second = {
            field: get_units_per_second(self.columns[field])
            for field in TIME_FIELDS
            if field in self.columns
        }
        self.decimal_mark = self._detect_decimal_mark(table)
        speakers = {self._get_value(row, "speaker") for row in table.rows} - {""}
        self.speakers_are_initials = bool(speakers) and all(
            len(name) in (2, 3) and name.isalpha() and name.isupper() for name in speakers
        )
        self.first_spellings: dict[tuple[str, str], tuple[str, int]] = {}

    def parse_row(self, row: CsvRow) -> Utterance:
        """Return the utterance that `row` describes, or raise `AngerError`."""
        if row.has_extra_cells:
            raise AngerError("has more cells than the header; quote cells that hold the delimiter")
        path, name = self._find_audio_file(row)
        emotion, angry = self._parse_label(row)
        start, end = self._parse_time(row, "start"), self._parse_time(row, "end")
        if "start" in self.columns and (duration := self._parse_time(row, "duration")) is not None:
            end = round((start or 0) + duration, 9)
        return Utterance(
            path=path,
            name=name,
            emotion=emotion,
            angry=angry,
            speaker=self._parse_id(row, "speaker"),
            dialog=self._parse_id(row, "dialog"),
            turn=self._parse_integer(row, "turn"),
            split=self._parse_split(row),
            start=start,
            end=end,
            channel=self._parse_integer(row, "channel"),
            corpus=self.corpus,
            attributes=tuple((name, row.cells.get(name, "")) for name in self.extra_columns),
        )

    def get_labels(self, row: CsvRow) -> list[str]:
        """Return the `emotion` and `label` cells that `row` has, in lower case."""
        cells = (self._get_cell(row, field).lower() for field in LABEL_FIELDS)
        return [_normalise_name(cell) for cell in cells if cell not in _MISSING_LABELS]

    def check_duration(self, row: CsvRow, seconds: float) -> None:
        """Without a `start` column, check that the row's `duration` is close to `seconds`."""
        duration = None if "start" in self.columns else self._parse_time(row, "duration")
        if duration is not None and abs(duration - seconds) > _MAX_DURATION_ERROR_SECONDS:
            raise AngerError(
                f"{self.columns['duration']} is {duration:g} s, but the audio lasts "
                f"{seconds:.2f} s; add a `start` column for a segment, or rename this column"
            )

    def _get_cell(self, row: CsvRow, field: str) -> str:
        return row.cells.get(self.columns[field], "") if field in self.columns else ""

    def _get_value(self, row: CsvRow, field: str) -> str:
        """Return the cell of an optional field, or "" if it holds a missing-value marker."""
        return clear_missing_value(self._get_cell(row, field))

    def _create_error(self, row: CsvRow, field: str, reason: str) -> AngerError:
        column = self.columns[field]
        hint = "" if column == field else f" (read as `{field}`; rename the column if it is not)"
        return AngerError(f"{column} {self._get_cell(row, field)!r} {reason}{hint}")

    def _detect_decimal_mark(self, table: CsvTable) -> str:
        """Return the mark that makes a possible thousands separator an error, not a misread."""
        cells = (self._get_value(row, field) for row in table.rows for field in TIME_FIELDS)
        numbers = [cell for cell in cells if cell and ":" not in cell]
        with_comma, with_point = ([cell for cell in numbers if mark in cell] for mark in ",.")
        if table.delimiter != ";":
            return "." if all(map(_GROUPED_THOUSANDS.fullmatch, with_comma)) else ","
        # Locales that delimit with semicolons write 1100 as `1.100`, beside plain integers.
        has_grouping_points = 0 < len(with_point) < len(numbers) and all(
            _GROUPED_THOUSANDS.fullmatch(cell.replace(".", ",")) for cell in with_point
        )
        return "," if with_comma or has_grouping_points else "."

    def _find_audio_file(self, row: CsvRow) -> tuple[Path, str]:
        cell = self._get_cell(row, "path")
        if cell.startswith("file:///"):  # can hold any bytes, unlike a plain cell
            path = Path(os.fsdecode(unquote_to_bytes(cell.removeprefix("file://"))))
            if os.path.exists(path):  # noqa: PTH110
                return path, cell
        name = cell.replace("\\", "/")
        if not name:
            raise AngerError("the path is blank")
        # macOS stores names in NFD, and spreadsheets convert them to NFC.
        for form in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
            # The second spelling is the one that works in the C locale.
            for path in (self.directory / form, self.directory / os.fsdecode(form.encode())):
                if os.path.exists(path):  # noqa: PTH110 (never raises, unlike Path.exists on 3.12)
                    return path, form
        raise self._create_error(
            row, "path", f"does not exist; paths are absolute, or relative to {self.directory}"
        )

    def _parse_label(self, row: CsvRow) -> tuple[str, bool]:
        if not (labels := self.get_labels(row)):
            raise AngerError("the label is blank or a missing-value marker")
        classes = {is_positive_label(label, self.positive_labels) for label in labels}
        if len(classes) > 1:
            raise AngerError(
                f"emotion {labels[0]!r} and label {labels[1]!r} disagree about the class; "
                "rename the column that should be ignored, or give data.label_column"
            )
        return labels[0], classes.pop()

    def _parse_id(self, row: CsvRow, field: str) -> str:
        if field == "speaker" and self.speakers_are_initials and self._get_cell(row, field) == "NA":
            raise self._create_error(
                row,
                field,
                "could be initials, like the other ids, or a missing value; "
                "rename that speaker, or leave the cell blank",
            )
        name = _normalise_name(self._get_value(row, field))
        if SPREADSHEET_ERROR.fullmatch(name):
            raise self._create_error(row, field, "is a spreadsheet error value")
        first_name, line_number = self.first_spellings.setdefault(
            (field, canonicalise_text(name)), (name, row.line_number)
        )
        if name != first_name:
            raise AngerError(
                f"{field} {name!r} could be the same as {field} {first_name!r} of line "
                f"{line_number}; spell them identically, or rename one"
            )
        return name

    def _parse_split(self, row: CsvRow) -> str:
        split = canonicalise_text(self._get_value(row, "split"))
        if split and split not in _SPLITS:
            raise self._create_error(row, "split", "is not train, dev or test")
        return _SPLITS.get(split, "")

    def _parse_integer(self, row: CsvRow, field: str) -> int | None:
        if not (text := canonicalise_text(self._get_value(row, field))):
            return None
        if not re.fullmatch(r"\d{1,18}", text):
            raise self._create_error(row, field, "is not a non-negative integer")
        return int(text)

    def _parse_time(self, row: CsvRow, field: str) -> float | None:
        """Return seconds."""
        if not (text := unicodedata.normalize("NFKC", self._get_value(row, field))):
            return None
        if clock := _CLOCK_TIME.fullmatch(text):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
            return round(3600 * hours + 60 * minutes + seconds, 9)
        mark = self.decimal_mark
        if not re.fullmatch(rf"\+?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", text):
            raise self._create_error(
                row,
                field,
                f"is not a time such as 1234{mark}5 or 20:34{mark}5; use one decimal mark for "
                "the whole file, and no sign, unit or thousands separator",
            )
        seconds = float(text.replace(",", ".")) / self.units_per_second[field]
        if seconds > 3600 * MAX_HOURS:  # such as a Unix time, or a telephone number in `from`
            raise self._create_error(row, field, f"is over the limit of {MAX_HOURS} hours")
        return seconds


def clear_missing_value(cell: str) -> str:
    """Return `cell`, or "" if it holds a missing-value marker."""
    return "" if cell.lower() in _MISSING_VALUES else cell


def _normalise_name(cell: str) -> str:
    """Return an id or label in NFC. pandas appends `.0` to integers if any cell is blank."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", cell))
