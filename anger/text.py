"""Text formatting for CSV files and terminals. User-supplied text is never interpreted."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t")
# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates that represent
# undecodable bytes in file names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Format `rows` as CSV that is safe to print and to open in a spreadsheet.

    In string cells, control characters other than newline and tab are escaped, and a value that a
    spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return output.getvalue()


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell, keep="\n\t")
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def escape_control_characters(text: str, keep: str = "") -> str:
    """Replace each control character in `text` that is not in `keep` with its Python escape."""
    return _CONTROL_CHARACTER.sub(
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text
    )


def format_timestamp(seconds: float) -> str:
    """Format `seconds`, rounded down, as `m:ss` or `h:mm:ss`."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
