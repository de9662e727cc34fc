import csv
import io
import re
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from anger.data import table
from anger.data.manifest import describe_labels, read_manifests, read_with_durations
from anger.data.utterance import Utterance
from anger.errors import AngerError

CLEAN_CSV = """\
path,speaker,emotion,dialog,turn,split,start,end,channel
sub/müller.wav,03,anger,d1,1,train,0.25,1.125,
call.wav,Zoë,emphatic,d2,2,test,1,2,2
"""


@pytest.fixture
def write_csv(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ["sub/müller.wav", "a.wav", "b.wav", "c.wav"]:
        soundfile.write(tmp_path / name, np.zeros(16000), 8000)
    soundfile.write(tmp_path / "call.wav", np.full((16000, 2), [0.1, 0.2]), 8000)

    def write_csv(text, name="m.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return write_csv


def test_read_manifests_parses_every_column(write_csv, tmp_path):
    first, second = "sub/müller.wav", "call.wav"
    assert [replace(u, corpus="") for u in read_manifests(write_csv(CLEAN_CSV))] == [
        Utterance(tmp_path / first, first, "anger", True, "03", "d1", 1, "train", 0.25, 1.125),
        Utterance(tmp_path / second, second, "emphatic", False, "Zoë", "d2", 2, "test", 1, 2, 2),
    ]


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": re.sub(r"(\d)\.", r"\1,", CLEAN_CSV.replace(",", ";")),
    "quoted decimal commas": re.sub(r"(\d)\.(\d+)", r'"\1,\2"', CLEAN_CSV),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "case": CLEAN_CSV.replace("path", "PATH").replace("anger", "Anger").replace("test", "Test"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n"),
    "title": 'Calls, "March\n\nsep=,\n' + CLEAN_CSV,
    "backslashes": CLEAN_CSV.replace("/", "\\"),
    "pandas": CLEAN_CSV.replace(",1,train", ",1.0,train").replace(",2\n", ",2.0\n"),
    "extra columns": CLEAN_CSV.replace("\n", ",,note\n"),
    "repeated header": CLEAN_CSV + CLEAN_CSV.splitlines()[0],
    "title with a column name": "File, exported in March\n" + CLEAN_CSV,
    "aliases": CLEAN_CSV.replace("path,speaker", "File Name,spk_id").replace("split", "subset"),
    "aliases beside exact names": CLEAN_CSV.replace("channel", "channel,filename,speaker_id"),
    "full-width characters": CLEAN_CSV.replace("train,0.25", "ｔｒａｉｎ,０．２５"),
    "split names": CLEAN_CSV.replace("train", "Training").replace("test", "testing"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_manifests_accepts_csv_variants(write_csv, variant):
    utterances = read_manifests(write_csv(CSV_VARIANTS[variant]))
    has_extra_columns = variant in ("extra columns", "aliases beside exact names")
    assert all(bool(u.attributes) == has_extra_columns for u in utterances)
    assert [replace(u, attributes=()) for u in utterances] == read_manifests(write_csv(CLEAN_CSV))


def test_read_manifests_accepts_any_column_order_delimiter_and_quoting(write_csv):
    rng, expected = np.random.default_rng(0), read_manifests(write_csv(CLEAN_CSV))
    cells = np.array([line.split(",") for line in CLEAN_CSV.splitlines()])
    for _ in range(40):
        notes = ["note", *("".join(rng.choice(list('a ,;"\t\n'), 6)) for _ in cells[1:])]
        rows = rng.permutation(np.column_stack([cells, notes]), axis=1)
        text = io.StringIO()
        quoting = int(rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        csv.writer(text, delimiter=rng.choice(list(",;\t")), quoting=quoting).writerows(rows)
        assert read_manifests(write_csv(text.getvalue())) == [
            replace(u, attributes=(("note", note.strip()),))
            for u, note in zip(expected, notes[1:], strict=True)
        ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("missing.wav,anger", "'missing.wav' does not exist"),
        ("m.csv,anger", "not audio"),
        ("sub,anger", "directory"),
        (",anger", "path is blank"),
        ("b.wav,", "label is blank"),
        ("b.wav,#N/A", "label is blank"),
        ("b.wav,#REF!", "spreadsheet error"),
        ("b.wav,anger\0", "invisible"),
        ("b.wav,anger?", "differs from 'anger'"),
        ("b.wav,joy,3", "speaker '3' could be the same as speaker '03' of line 2"),
        ("b.wav,joy,,1,2.5", "past the file's end at 2.00 s"),
        ("b.wav,joy,,2", "past the file's end"),
        ("b.wav,joy,,1,0.5", "not after start"),
        ("b.wav,joy,,-1", "start '-1' is not a time"),
        ("b.wav,joy,,0:61", "start '0:61' is not a time"),
        ("b.wav,joy,,0:60:01", "start '0:60:01' is not a time"),
        ("b.wav,joy,,1e999", "over the limit of 24 hours"),
        ("b.wav,joy,#REF!", "speaker '#REF!' is a spreadsheet error"),
        ("b.wav,joy,,inf", "start 'inf' is not a time"),
        ('b.wav,joy,,"1,234"', "thousands"),
        ('b.wav,joy,,"0,5",1.5', "one decimal mark"),
        ("b.wav,joy,,,,2", "no channel 2"),
        ("b.wav,joy,,,,left", "channel 'left' is not a non-negative integer"),
        ("b.wav,joy,,,,,eval", "split 'eval'"),
        ("b.wav,joy,,0,5,1,5,1", "more cells"),
        ("call.wav,joy", "add a `channel` column"),
        ("sub/../a.wav,joy,,0,2", "repeats the audio of .*line 2"),
        ('b.wav,"joy\nc.wav,joy', "quote"),
    ],
)
def test_read_manifests_reports_invalid_row_with_line_number(write_csv, rows, message):
    manifest = write_csv(f"path,label,speaker,start,end,channel,split\na.wav,anger,03\n{rows}\n")
    with pytest.raises(AngerError, match=f"^[^\n]*m.csv line 3: .*{message}"):
        read_manifests(manifest)


def test_read_manifests_reports_invalid_rows_of_all_manifests(write_csv):
    first = write_csv('Title\npath,label,note\nx.wav,1\n\na.wav,1,"two\nlines"\nb.wav,\n')
    second = write_csv("path,label\na.wav,0\n", "n.csv")
    with pytest.raises(AngerError) as error:
        read_manifests([first, second])
    locations = re.findall(r"(\w)\.csv line (\d):", str(error.value))
    assert locations == [("m", "3"), ("m", "7"), ("n", "2")]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("", "utf-8", "no header"),
        ("item,label\na.wav,1", "utf-8", "`path` column.*item, label"),
        ("file,wav,label\na.wav,b.wav,1", "utf-8", "`file` and `wav` could each be `path`"),
        ("path,label,speker\na.wav,1,3", "utf-8", "`speker` may be a misspelling of `speaker`"),
        ("path,label,start_sample\na.wav,1,3", "utf-8", "not in seconds or milliseconds"),
        ("path,label,duration\na.wav,1,0.5", "utf-8", "duration is 0.5 s, but the audio lasts 2"),
        ("path,label,from\na.wav,1,+4670123456", "utf-8", "read as `start`; rename the column"),
        ("path,mood\na.wav,1", "utf-8", "`emotion` or a `label`.*mood"),
        ("path,label,Label\na.wav,1,0", "utf-8", "more than one `label`"),
        ("path,emotion,label\na.wav,anger,0", "utf-8", "disagree"),
        ("path;label;start;end\na.wav;1;0;1.100", "utf-8", "'1.100'.*thousands separator"),
        ("path,label\n", "utf-8", "no rows"),
        (CLEAN_CSV, "cp1252", "save it as CSV UTF-8"),
        (CLEAN_CSV, "utf-16", "save it as CSV UTF-8"),
    ],
)
def test_read_manifests_rejects_invalid_header_or_encoding(write_csv, text, encoding, message):
    with pytest.raises(AngerError, match=f"m.csv.*{message}"):
        read_manifests(write_csv(text, encoding=encoding))


def test_read_manifests_reports_missing_manifest(tmp_path):
    with pytest.raises(AngerError, match="missing.csv: cannot be read"):
        read_manifests(str(tmp_path / "missing.csv"))


def test_read_manifests_enforces_row_limit(write_csv, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    assert len(read_manifests(write_csv(CLEAN_CSV))) == 2
    with pytest.raises(AngerError, match="limit of 2 rows"):
        read_manifests(write_csv(CLEAN_CSV + "a.wav,1,joy"))


@pytest.mark.parametrize(
    ("angry_label", "other_label", "positive"),
    [
        ("FRUSTRATED", "emphatic", None),
        ("True", "False", None),
        ("1.0", "0.0", None),
        ("+1", "-1", None),
        ("1.00e+00", "0.00e+00", None),
        ("upset", "negative", ["Upset"]),
        ("upset", "u", "upset"),
        ("05", "1", [5]),
        ("0", "1", 0),
        ("yes", "no", [True]),
        ("FALSE", "TRUE", [False]),
    ],
)
def test_read_manifests_maps_labels_to_classes(write_csv, angry_label, other_label, positive):
    utterances = read_manifests(
        write_csv(f"path,label\na.wav,{angry_label}\nb.wav,{other_label}\n"), positive
    )
    assert [u.angry for u in utterances] == [True, False]


def test_read_manifests_requires_positive_label_in_any_manifest(write_csv):
    negative_manifest = write_csv("path,label\na.wav,calm\nb.wav,calm\n")
    with pytest.raises(AngerError, match=r"no label counts as angry; the labels are calm \(2\)"):
        read_manifests(negative_manifest)
    utterances = read_manifests(
        [negative_manifest, write_csv("path,emotion\nc.wav,Angry\n", "n.csv")]
    )
    assert describe_labels(utterances) == "angry: angry (1); not angry: calm (2)"


def test_read_manifests_unifies_speaker_ids_across_manifests(write_csv):
    train = write_csv("path,label,speaker\na.wav,1,03\n")
    test = write_csv("path,label,speaker\nb.wav,0,3\nc.wav,0,30\n", "n.csv")
    assert [u.speaker for u in read_manifests([train, test])] == ["03", "03", "30"]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("start,stop", "65,65.5"),
        ("start,duration", "65,0.5"),
        ("start_time,end_time", "65,65.5"),
        ("Begin Time (s),End Time (s)", "65,65.5"),
        ("onset,offset", "65,65.5"),
        ("offset,duration", "65,0.5"),
        ("tmin,tmax", "65,65.5"),
        ("start_ms,durationMs", "65000,500"),
        ("start,end,duration", "65,65.5,70"),
        ("start,end", "1:05,00:01:05.5"),
        ("start,end", '65.0,"00:01:05,500"'),
    ],
)
def test_read_manifests_parses_segment_columns(write_csv, tmp_path, columns, cells):
    soundfile.write(tmp_path / "long.wav", np.zeros(70 * 8000), 8000)
    (utterance,) = read_manifests(write_csv(f"path,label,{columns}\nlong.wav,1,{cells}\n"))
    assert (utterance.start, utterance.end) == (65, 65.5)


def test_read_manifests_ignores_metadata_columns(write_csv):
    header = "path,label,duration,length,channels,speaker_age,start_date"
    (utterance,) = read_manifests(write_csv(f"{header}\na.wav,1,2.2,57,1,40,2024-01-05\n"))
    assert (utterance.speaker, utterance.start, utterance.end) == ("", None, None)


@pytest.mark.parametrize("marker", ["NA", "nan", "#N/A", "NULL", "None", "unknown", "-"])
def test_read_manifests_treats_missing_value_markers_as_blank(write_csv, marker):
    def read_with_marker(cell):
        return read_manifests(write_csv(CLEAN_CSV + f"a.wav,{cell},joy" + f",{cell}" * 6))

    assert read_with_marker(marker) == read_with_marker("")


def test_read_manifests_reads_integers_that_pandas_wrote_as_floats(write_csv):
    utterances = read_manifests(write_csv("path,label,speaker\na.wav,1.0,17.0\nb.wav,0.0,\n"))
    assert [(u.emotion, u.speaker) for u in utterances] == [("1", "17"), ("0", "")]


def test_read_manifests_rejects_na_among_initials(write_csv):
    with pytest.raises(AngerError, match="line 3: speaker 'NA' could be initials"):
        read_manifests(write_csv("path,label,speaker\na.wav,1,JK\nb.wav,0,NA\nc.wav,0,MLE\n"))


def test_read_manifests_gives_each_manifest_a_unique_corpus_name(write_csv, tmp_path):
    manifests = []
    for directory, audio in [("a/x", "a.wav"), ("b/x", "b.wav"), ("b/y", "c.wav")]:
        (tmp_path / directory).mkdir(parents=True)
        manifests.append(write_csv(f"path,label\n../../{audio},1\n", f"{directory}/m.csv"))
    assert [u.corpus for u in read_manifests(manifests)] == ["a/x/m.csv", "b/x/m.csv", "y/m.csv"]


def test_read_manifests_rejects_19_hour_row_but_accepts_its_segments(write_csv, tmp_path):
    data_size = 19 * 3600 * 8000
    with (tmp_path / "long.ulaw").open("wb") as file:
        file.truncate(data_size)  # a sparse file
    with pytest.raises(AngerError, match="line 2: long.ulaw.*over the limit"):
        read_manifests(write_csv("path,label\nlong.ulaw,1\n"))
    segment_manifest = write_csv("path,label,start,end\nlong.ulaw,1,18:00:00,18:00:03\n")
    assert read_with_durations(segment_manifest)[0][1] == 3


def test_read_with_durations_checks_positive_against_both_label_columns(write_csv):
    manifest = write_csv("path,emotion,label\na.wav,upset,1\nb.wav,calm,0\n")
    assert [u.angry for u, _ in read_with_durations(manifest, ["upset", 1])] == [True, False]
    with pytest.raises(AngerError, match="lists 'upsett', which no utterance has"):
        read_with_durations(manifest, ["upset", 1, "upsett"])
    assert len(read_with_durations(manifest, ["upset", 1, "furious"], require_all=False)) == 2
