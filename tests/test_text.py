import pytest

from anger.text import escape_control_characters, format_csv, format_timestamp


def test_format_csv_escapes_formulas_and_control_characters():
    row = ["=1+1", "a,b", -1.5, "03", "\x1b[2J\r", "a\nb"]
    assert format_csv([row]) == '\'=1+1,"a,b",-1.5,03,\\x1b[2J\\r,"a\nb"\n'


def test_escape_control_characters_preserves_printable_text():
    assert (
        escape_control_characters("Zoë\u00a0怒\x9b\u202e\udcff") == "Zoë\u00a0怒\\x9b\\u202e\\udcff"
    )


@pytest.mark.parametrize(
    ("seconds", "expected"), [(7.9, "0:07"), (600, "10:00"), (3723, "1:02:03")]
)
def test_format_timestamp_shows_hours_only_if_nonzero(seconds, expected):
    assert format_timestamp(seconds) == expected
