"""Match the column names of a manifest to its fields."""

import re
from difflib import get_close_matches

from anger.errors import AngerError

LABEL_FIELDS = ("emotion", "label")
TIME_FIELDS = ("start", "end", "duration")

_ID_SUFFIX = r"(id|name|no|num|number|code)?"
_UNITS_PER_SECOND = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], 1000),
}
_UNSUPPORTED_UNITS = "samples?|frames?|min|mins|minutes?|us|ns"
_TIME_PATTERN = (
    r"(seg|segment|utt|utterance|turn|clip|time|t)?({})(time|timestamp)?(in)?"
    f"(?P<unit>{'|'.join(_UNITS_PER_SECOND)}|{_UNSUPPORTED_UNITS})"
)
# The aliases of each field, matched against names without spaces and punctuation.
_ALIAS_PATTERNS = {
    "path": r"(audio|wav|recording)(file)?(name|path)?|file(name|path)?|path|fname",
    "emotion": r"emo|emotions?(label|class|category|name)?|labels?|class|category",
    "speaker": rf"(speaker|spk|spkr|talker|actor|participant){_ID_SUFFIX}",
    "dialog": rf"(dialog|dialogue|conversation|conv){_ID_SUFFIX}|(call|session)id",
    "turn": r"turn(id|index|idx|no|num|number)?",
    "split": r"(data|dataset)?split|set|subset|partition",
    "channel": r"(channel|chan|ch)(no|num|number)?",
    "start": _TIME_PATTERN.format("start|begin|beg|onset|offset|from|tmin|xmin"),
    "end": _TIME_PATTERN.format("end|stop|finish|to|tmax|xmax"),
    "duration": _TIME_PATTERN.format("duration|dur|length|len"),
}
# If one of these fields were ignored because of a typing error, results would change silently.
_SPELL_CHECKED_FIELDS = ("speaker", "dialog", "split", "start", "end", "duration")
_MIN_SIMILARITY = 0.8


def count_known_columns(header: list[str]) -> int:
    """Return how many distinct fields the lower-case names in `header` match."""
    return len({_match_field(name, header) for name in header} - {None})


def resolve_columns(header: list[str], label_column: str | None = None) -> dict[str, str]:
    """Return the column that holds each field.

    A column with the field's own name takes precedence over aliases. Other columns are ignored.

    Args:
        header: The lower-case column names.
        label_column: The column of the labels, instead of `emotion`, `label` or an alias.

    Raises:
        AngerError: A required column is missing, or a name is repeated, ambiguous or misspelt.
    """
    columns = {field: field for field in [*_ALIAS_PATTERNS, "label"] if field in header}
    found = ", ".join(filter(None, header)) or "no header"
    if label_column is not None:
        columns.pop("label", None)
        columns["emotion"] = label_column.strip().lower()
        if columns["emotion"] not in header:
            raise AngerError(
                f"has no column data.label_column={label_column}; it has {found[:200]}"
            )
    for field in _ALIAS_PATTERNS:
        if field == "duration" and {"start", "end"} <= columns.keys():
            columns.pop(field, None)  # redundant, or the duration of the whole call
        elif field == "emotion" and "label" in columns:
            continue
        elif field not in columns and (column := _find_alias(field, header, columns)):
            columns[field] = column
    for column in columns.values():
        if header.count(column) > 1:
            raise AngerError(f"has more than one `{column}` column")
    if "path" not in columns:
        raise AngerError(
            f"needs a `path` column, in a header separated by commas, semicolons or tabs; "
            f"it has {found[:200]}"
        )
    if columns.keys().isdisjoint(LABEL_FIELDS):
        raise AngerError(
            f"needs an `emotion` or a `label` column, or data.label_column; it has {found}"
        )
    _check_spelling(header, columns)
    return columns


def get_units_per_second(column: str) -> int:
    """Return 1000 if the name of the time column `column` ends in milliseconds, else 1."""
    if (unit := _parse_unit(column)) not in _UNITS_PER_SECOND:
        raise AngerError(
            f"column `{column}` is not in seconds or milliseconds; convert it, or rename it"
        )
    return _UNITS_PER_SECOND[unit]


def _parse_unit(column: str) -> str:
    name = _strip_punctuation(column)
    matches = (re.fullmatch(_ALIAS_PATTERNS[field], name) for field in TIME_FIELDS)
    return next(filter(None, matches))["unit"]


def _find_alias(field: str, header: list[str], columns: dict[str, str]) -> str | None:
    aliases = [name for name in dict.fromkeys(header) if _match_field(name, header) == field]
    if field == "duration" and "start" not in columns:
        # Without a start, a duration is only metadata, and a `length` may be a transcript's.
        aliases = [name for name in aliases if "len" not in name]
        return next((name for name in aliases if _parse_unit(name) in _UNITS_PER_SECOND), None)
    if len(aliases) > 1:
        raise AngerError(
            f"columns `{'` and `'.join(aliases)}` could each be `{field}`; rename one to `{field}`"
        )
    return aliases[0] if aliases else None


def _match_field(column: str, header: list[str]) -> str | None:
    name = _strip_punctuation(column)
    for field, pattern in _ALIAS_PATTERNS.items():
        if re.fullmatch(pattern, name):
            # `offset` is the start in `offset,duration`, and the end in `onset,offset`.
            is_end = "offset" in name and any("onset" in other for other in header)
            return "end" if is_end else field
    return None


def _check_spelling(header: list[str], columns: dict[str, str]) -> None:
    missing = [field for field in _SPELL_CHECKED_FIELDS if field not in columns]
    for column in header:
        name = _strip_punctuation(column)
        candidates = [field for field in missing if abs(len(field) - len(name)) <= 1]
        matches = get_close_matches(name, candidates, cutoff=_MIN_SIMILARITY)
        if matches and _match_field(column, header) is None and column not in columns.values():
            raise AngerError(
                f"column `{column}` may be a misspelling of `{matches[0]}`; correct it, "
                "or give it a distinct name"
            )


def _strip_punctuation(column: str) -> str:
    return re.sub(r"[\W_]", "", column)
