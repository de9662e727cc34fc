import os
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from anger.cli.corpus import main
from anger.cli.main import run_command
from anger.errors import AngerError

DIALOGS = ["n", "nn", "ne", "NNN", "enNn", "neNN", "nNe", "n" * 21]
LABELS = {"n": "neutral", "e": "emphatic", "N": "negative"}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", np.zeros(8000 * 72), 8000)
    turns = [
        f"d{dialog},{turn},{LABELS[letter]}"
        for dialog, letters in enumerate(DIALOGS)
        for turn, letter in reversed(list(enumerate(letters)))
    ]
    rows = [f"a.wav,{second},{second + 1},{turn}" for second, turn in enumerate(turns)]
    (tmp_path / "dialogs.csv").write_text("\n".join(["path,start,end,dialog,turn,label", *rows]))
    return tmp_path


def read_printed_rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [re.split(r" {2,}", line) for line in lines]


def test_corpus_prints_dialog_statistics_and_writes_figure(directory, capsys):
    main(["dialogs.csv"])
    rows = read_printed_rows(capsys)
    assert ["mean turns per dialog", "5.0"] in rows
    assert ["median turns", "3"] in rows
    assert ["most turns", "21"] in rows
    assert ["utterances", "29 (72.5%)", "4 (10.0%)", "7 (17.5%)"] in rows
    assert ["dialogs", "3 (37.5%)", "1 (12.5%)", "4 (50.0%)"] in rows
    assert (directory / "dialog-lengths.png").read_bytes().startswith(b"\x89PNG")


def test_corpus_replaces_figure_only_with_overwrite(directory):
    (directory / "existing.png").write_text("existing")
    with pytest.raises(AngerError, match="existing.png exists"):
        main(["dialogs.csv", "--figure", "existing.png"])
    assert (directory / "existing.png").read_text() == "existing"
    main(["dialogs.csv", "--figure", "existing.png", "--overwrite"])
    assert (directory / "existing.png").read_bytes().startswith(b"\x89PNG")


def test_corpus_prints_counts_and_hours_without_dialogs(directory, capsys):
    text = "path,start,end,speaker,label\na.wav,0,54,[/b],[red]\na.wav,54,,:cat:,[red]\n"
    (directory / "calm.csv").write_text(text)
    main(["calm.csv"])
    rows = read_printed_rows(capsys)
    assert ["[red]", "2 (100.0%)", "0", "0.020"] in rows
    assert ["[/b]", "1 (50.0%)", "0", "0.015"] in rows
    assert [":cat:", "1 (50.0%)", "0", "0.005"] in rows
    assert not list(directory.glob("*.png"))
    main(["calm.csv", "--positive", "[red]"])
    assert ["[red]", "2 (100.0%)", "2", "0.020"] in read_printed_rows(capsys)


def test_corpus_help_imports_no_numerical_library():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'av', 'torch', 'matplotlib']));"
        "from anger.cli.corpus import main; main(['--help'])"
    )
    assert "anger corpus" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("figure", ["dialogs.csv", "a.wav", "link.png"])
def test_corpus_never_replaces_input_with_figure(directory, figure):
    (directory / "link.png").symlink_to("a.wav")
    expected = (directory / figure).read_bytes()
    with pytest.raises(AngerError, match="would replace the input"):
        main(["dialogs.csv", "--figure", figure, "--overwrite"])
    assert (directory / figure).read_bytes() == expected


def test_corpus_rejects_figure_without_dialogs(directory):
    (directory / "m.csv").write_text("path,label\na.wav,anger\n")
    with pytest.raises(AngerError, match="--figure x.png needs rows with a `dialog`"):
        main(["m.csv", "--figure", "x.png"])


def test_corpus_escapes_control_characters_in_output_and_errors(directory, capsys):
    (directory / "m.csv").write_text("path,label,speaker\na.wav,anger,\x1b[2Jx\n")
    run_command("corpus", ["m.csv"])
    assert [r"\x1b[2Jx", "1 (100.0%)", "1", "0.020"] in read_printed_rows(capsys)
    (directory / "\x1b[1m.csv").write_text("path,\x1b[2J\na.wav,anger\n")
    with pytest.raises(SystemExit) as error:
        run_command("corpus", ["\x1b[1m.csv"])
    assert "\x1b" not in str(error.value) and str(error.value).count(r"\x1b") == 2


def test_corpus_reads_accented_text_in_ascii_locale(directory):
    (directory / "a.wav").rename("müller.wav")
    (directory / "m.csv").write_text("path,label\nmüller.wav,colère\n", "utf-8")
    script = "from anger.cli.main import main; main()"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "corpus", "m.csv", "--positive", "colère"],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    assert output.decode().startswith("colère: colère (1); not colère: none")
