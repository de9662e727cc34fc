import hashlib
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from anger.data import corpora
from anger.data.corpora import read_cremad, read_emodb, read_ravdess
from anger.data.manifest import read_manifests
from anger.errors import AngerError


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return str(directory)


def summarise_corpus(utterances):
    return [(u.name, u.speaker, u.emotion, u.angry) for u in utterances]


def test_read_emodb_accepts_root_or_wav_directory(tmp_path):
    root = create_empty_files(
        tmp_path, "wav/08b02Ab.wav", "wav/03a01Wa.wav", "wav/._03a01Wa.wav", "x/03a01Fa.txt"
    )
    assert summarise_corpus(read_emodb(root)) == [
        ("wav/03a01Wa.wav", "03", "anger", True),
        ("wav/08b02Ab.wav", "08", "fear", False),
    ]
    assert [u.name for u in read_emodb(root + "/wav")] == ["03a01Wa.wav", "08b02Ab.wav"]


def test_read_cremad_prefers_wav_to_mp3(tmp_path):
    root = create_empty_files(
        tmp_path,
        "AudioMP3/1001_DFA_ANG_XX.mp3",
        "AudioWAV/1001_DFA_ANG_XX.wav",
        "AudioWAV/1040_ITH_SAD_X.wav",
        "VideoFlash/1002_DFA_ANG_XX.flv",
    )
    assert summarise_corpus(read_cremad(root)) == [
        ("AudioWAV/1001_DFA_ANG_XX.wav", "1001", "anger", True),
        ("AudioWAV/1040_ITH_SAD_X.wav", "1040", "sadness", False),
    ]


def test_read_ravdess_skips_songs_and_copies(tmp_path):
    speech = "Actor_07/03-01-05-01-02-01-07.wav"
    root = create_empty_files(
        tmp_path, speech, f"A_copy/{speech}", "Actor_07/03-02-05-01-02-01-07.wav"
    )
    assert summarise_corpus(read_ravdess(root)) == [(speech, "07", "anger", True)]


def test_corpus_readers_reject_invalid_root(tmp_path):
    with pytest.raises(AngerError, match="missing: no such directory"):
        read_emodb(str(tmp_path / "missing"))
    with pytest.raises(AngerError, match="contains no RAVDESS"):
        read_ravdess(str(tmp_path))
    with pytest.raises(AngerError, match="data.root"):
        read_cremad(None)


def test_read_emodb_follows_symlinked_directories(tmp_path):
    create_empty_files(tmp_path, "root/03a01Wa.wav", "external/08b02Ab.wav")
    (tmp_path / "root/link").symlink_to(tmp_path / "external")
    assert [u.name for u in read_emodb(tmp_path / "root")] == ["03a01Wa.wav", "link/08b02Ab.wav"]


def test_read_emodb_reports_unreadable_entries(tmp_path):
    root = create_empty_files(tmp_path, "03a01Wa.wav")
    (tmp_path / "more").symlink_to(tmp_path / "unmounted")
    with pytest.raises(AngerError, match="more: cannot be read"):
        read_emodb(root)


@pytest.fixture
def served_zip(tmp_path, monkeypatch):
    """Serve a mock EmoDB archive from a loopback server."""
    archive = tmp_path / "emodb.zip"
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("wav/03a01Wa.wav", "sound")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(corpora, "EMODB_URL", f"http://127.0.0.1:{server.server_port}/emodb.zip")
    digest = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(corpora, "EMODB_DIGEST", f"md5:{digest}")
    yield archive
    server.shutdown()
    server.server_close()


def test_read_emodb_downloads_once(served_zip):
    (utterance,) = read_emodb(None)
    assert (utterance.name, utterance.path.read_text()) == ("wav/03a01Wa.wav", "sound")
    served_zip.unlink()
    assert read_emodb(None) == [utterance]


def test_read_emodb_rejects_failed_download_and_allows_retry(served_zip):
    valid_bytes = served_zip.read_bytes()
    served_zip.write_bytes(valid_bytes + b"!")
    with pytest.raises(AngerError, match="digest is wrong"):
        read_emodb(None)
    served_zip.unlink()
    with pytest.raises(AngerError, match="404.*data.root"):
        read_emodb(None)
    served_zip.write_bytes(valid_bytes)
    assert len(read_emodb(None)) == 1


@pytest.mark.parametrize("name", ["emodb", "ravdess"])
def test_corpus_readers_match_real_manifests(real_data, name):
    root = real_data / name
    expected = read_manifests(str(root / "manifest.csv"))
    assert set(getattr(corpora, f"read_{name}")(str(root))) == {
        replace(u, corpus="") for u in expected
    }
