import errno

import pytest

from anger.cli.terminal import print_status, report_errors
from anger.errors import AngerError


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (AngerError("first\n\x1b[2Jsecond"), "error: first\n\\x1b[2Jsecond"),
        (OSError(errno.ENOSPC, "No space", "a\nb.csv"), "error: a\\nb.csv: No space"),
        (OSError(errno.EISDIR, "Is a directory", ".tmp", None, "a"), "error: a: Is a directory"),
        (KeyboardInterrupt(), 130),
    ],
)
def test_report_errors_exits_with_escaped_message(error, expected):
    with pytest.raises(SystemExit) as exit_info, report_errors():
        raise error
    assert exit_info.value.code == expected


def test_print_status_escapes_control_characters(capsys):
    print_status("a\x1b]0;b\x07\nc")
    assert capsys.readouterr().err == "a\\x1b]0;b\\x07\nc\n"
