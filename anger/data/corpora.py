"""Published corpora, whose file names encode the speaker and the emotion."""

import re
import shutil
from pathlib import Path

from anger.audio.discovery import list_audio_files
from anger.data.utterance import Utterance
from anger.errors import AngerError
from anger.files import get_cache_directory

EMODB_URL = "https://zenodo.org/records/7447302/files/emodb.zip"
EMODB_DIGEST = "md5:9d21362dbc5676ef3ab4745d83ced0db"

_EMODB_PATTERN = r"(?P<speaker>\d\d)[ab]\d\d(?P<emotion>[WLEAFTN])[a-z]"
_EMODB_EMOTIONS = {
    "W": "anger",
    "L": "boredom",
    "E": "disgust",
    "A": "fear",
    "F": "joy",
    "T": "sadness",
    "N": "neutral",
}
# The published file 1040_ITH_SAD_X has a one-letter intensity level.
_CREMAD_PATTERN = r"(?P<speaker>\d{4})_[A-Z]{3}_(?P<emotion>ANG|DIS|FEA|HAP|NEU|SAD)_[A-Z]{1,2}"
_CREMAD_EMOTIONS = {
    "ANG": "anger",
    "DIS": "disgust",
    "FEA": "fear",
    "HAP": "joy",
    "NEU": "neutral",
    "SAD": "sadness",
}
# The prefix 03-01 selects audio-only speech, which excludes songs and videos.
_RAVDESS_PATTERN = r"03-01-(?P<emotion>0[1-8])-\d\d-\d\d-\d\d-(?P<speaker>\d\d)"
_RAVDESS_EMOTIONS = {
    "01": "neutral",
    "02": "calm",
    "03": "joy",
    "04": "sadness",
    "05": "anger",
    "06": "fear",
    "07": "disgust",
    "08": "surprise",
}
_PREFERRED_SUFFIXES = [".wav", ".flac", ".opus", ".mp3"]


def read_emodb(root: str | None) -> list[Utterance]:
    """Read Berlin EmoDB from the directory `root`; if it is None, download it into the cache."""
    root = str(_download_emodb()) if root is None else root
    return _read_corpus("EmoDB", root, _EMODB_PATTERN, _EMODB_EMOTIONS, "03a01Wa.wav")


def read_cremad(root: str | None) -> list[Utterance]:
    """Read CREMA-D from the directory `root`."""
    return _read_corpus("CREMA-D", root, _CREMAD_PATTERN, _CREMAD_EMOTIONS, "1001_DFA_ANG_XX.wav")


def read_ravdess(root: str | None) -> list[Utterance]:
    """Read the audio-only speech of RAVDESS from the directory `root`."""
    example_name = "03-01-05-01-01-01-01.wav"
    return _read_corpus("RAVDESS", root, _RAVDESS_PATTERN, _RAVDESS_EMOTIONS, example_name)


def _read_corpus(
    corpus: str, root: str | None, pattern: str, emotions: dict[str, str], example_name: str
) -> list[Utterance]:
    """Return one utterance for each file stem below `root` that matches `pattern`, sorted."""
    if root is None:
        raise AngerError(f"{corpus} is not downloaded automatically: set data.root=DIRECTORY")
    directory = Path(str(root)).expanduser().resolve()
    if not directory.is_dir():
        raise AngerError(f"{root}: no such directory (data.root should contain {corpus})")
    paths, errors = list_audio_files(directory)
    if errors:
        raise AngerError("\n".join(f"{e.filename}: cannot be read ({e.strerror})" for e in errors))
    utterances: dict[str, Utterance] = {}
    for path in sorted(paths, key=_rank_copy):
        if path.stem not in utterances and (fields := re.fullmatch(pattern, path.stem)):
            emotion, speaker = emotions[fields["emotion"]], fields["speaker"]
            name = path.relative_to(directory).as_posix()
            utterances[path.stem] = Utterance(path, name, emotion, emotion == "anger", speaker)
    if not utterances:
        raise AngerError(f"{root}: contains no {corpus} recordings (named like {example_name})")
    return list(utterances.values())


def _rank_copy(path: Path) -> tuple[str, int, int]:
    """Return a sort key that puts the preferred format and the least nested copy first."""
    suffix = path.suffix.lower()
    return path.stem, [*_PREFERRED_SUFFIXES, suffix].index(suffix), len(path.parts)


def _download_emodb() -> Path:
    import filelock
    import pooch

    directory = get_cache_directory() / "corpora" / "emodb"
    directory.mkdir(parents=True, exist_ok=True)
    marker = directory / "complete"
    with filelock.FileLock(directory / "lock"):  # the jobs of a sweep run concurrently
        if not marker.exists():
            try:
                archive = pooch.retrieve(EMODB_URL, EMODB_DIGEST, "emodb.zip", directory)
                shutil.unpack_archive(archive, directory)
            except (OSError, ValueError) as error:
                cause = "its digest is wrong" if type(error) is ValueError else error
                raise AngerError(
                    f"could not download EmoDB from {EMODB_URL} ({cause}); "
                    "download and unzip it manually, and set data.root=DIRECTORY"
                ) from error
            marker.touch()
            Path(archive).unlink()
    return directory
