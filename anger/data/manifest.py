"""Read corpora from CSV manifests, validating every row against its audio file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anger.audio.decode import END_TOLERANCE_SECONDS, AudioInfo, check_segment_length, probe_audio
from anger.audio.samples import check_channel
from anger.data.audio import read_utterance
from anger.data.columns import count_known_columns
from anger.data.duplicates import ListedSegment, find_duplicates
from anger.data.labels import (
    PositiveLabels,
    canonicalise_text,
    check_has_positive,
    check_label_mapping,
    describe_labels,
    parse_positive_labels,
)
from anger.data.rows import RowParser
from anger.data.table import read_table
from anger.data.utterance import Utterance
from anger.errors import AngerError

__all__ = ["describe_labels", "read_manifests", "read_with_durations"]

ManifestPaths = str | Path | Sequence[str | Path]


def read_manifests(
    path: ManifestPaths,
    positive: PositiveLabels = None,
    *,
    require_all: bool = True,
    label_column: str | None = None,
) -> list[Utterance]:
    """Read manifests as `read_with_durations` does, and require a positive utterance."""
    rows = read_with_durations(path, positive, require_all=require_all, label_column=label_column)
    utterances = [utterance for utterance, _ in rows]
    check_has_positive(utterances, positive)
    return utterances


def read_with_durations(
    path: ManifestPaths,
    positive: PositiveLabels = None,
    *,
    require_all: bool = True,
    label_column: str | None = None,
    is_multiclass: bool = False,
) -> list[tuple[Utterance, float]]:
    """Read and validate manifests.

    Args:
        path: One CSV file or several.
        positive: The labels of the positive class, or None for the default anger labels.
        require_all: Whether every entry of `positive` must match a row. Pass False for labels
            that come from a model file.
        label_column: The column of the labels, instead of `emotion` or `label`.
        is_multiclass: Whether every label is a class, so that none is ambiguous.

    Returns:
        Each utterance with its duration in seconds, in the order of the rows.

    Raises:
        AngerError: A manifest is invalid. The message lists every invalid row.
    """
    manifests, positive_labels = _list_paths(path), parse_positive_labels(positive)
    segments, labels, errors = [], [], []
    infos: dict[Path, AudioInfo] = {}
    first_spellings: dict[tuple[str, str], str] = {}
    for manifest, corpus in zip(manifests, _assign_corpus_names(manifests), strict=True):
        table = read_table(manifest, count_known_columns)
        try:
            parser = RowParser(
                table, manifest.parent.resolve(), corpus, positive_labels, label_column
            )
        except AngerError as error:
            raise AngerError(f"{manifest}: {error}") from None
        if not table.rows:
            raise AngerError(f"{manifest}: has no rows below its header")
        for row in table.rows:
            location = f"{manifest} line {row.line_number}"
            try:
                utterance = _unify_ids(parser.parse_row(row), first_spellings)
                segment = _locate_segment(utterance, location, infos)
                parser.check_duration(row, segment.end - segment.start)
            except AngerError as error:
                errors.append(f"{location}: {error}")
            else:
                segments.append(segment)
                labels += parser.get_labels(row)
    errors += find_duplicates(segments, infos)
    if errors:
        heading = [f"{len(errors):,} invalid rows:"] if len(errors) > 1 else []
        raise AngerError("\n".join(heading + errors))
    if not is_multiclass:
        check_label_mapping(labels, positive, require_all)
    return [(segment.utterance, segment.end - segment.start) for segment in segments]


def list_corpus_names(path: ManifestPaths) -> list[str]:
    """Return the name that each manifest has in `Utterance.corpus`, without reading it."""
    return _assign_corpus_names(_list_paths(path))


def _list_paths(path: ManifestPaths) -> list[Path]:
    if not path:
        raise AngerError("no manifest was given: set data.path=FILE.csv")
    entries = path if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    return [Path(str(entry)).expanduser() for entry in entries]


def _assign_corpus_names(manifests: list[Path]) -> list[str]:
    """Name each manifest `directory/file`, with as many more directories as make it unique."""
    paths = [("", *manifest.parent.resolve().parts[1:], manifest.name) for manifest in manifests]
    suffix_counts = Counter(parts[index:] for parts in set(paths) for index in range(len(parts)))
    names = []
    for parts in paths:
        suffixes = (parts[-length:] for length in range(2, len(parts) + 1))
        names.append("/".join(next(suffix for suffix in suffixes if suffix_counts[suffix] == 1)))
    return names


def _unify_ids(utterance: Utterance, first_spellings: dict[tuple[str, str], str]) -> Utterance:
    """Respell the speaker and dialog ids as in the first manifest that has them.

    A wrong merge only keeps two speakers in one fold, whereas a wrong split leaks one across folds.
    """
    speaker, dialog = (
        first_spellings.setdefault((field, canonicalise_text(name)), name)
        for field, name in (("speaker", utterance.speaker), ("dialog", utterance.dialog))
    )
    return replace(utterance, speaker=speaker, dialog=dialog)


def _locate_segment(
    utterance: Utterance, location: str, infos: dict[Path, AudioInfo]
) -> ListedSegment:
    """Validate `utterance` against its file, whose properties are cached in `infos`."""
    path = utterance.path.resolve()
    if path not in infos:
        infos[path] = probe_audio(utterance.path)
    info = infos[path]
    start = utterance.start or 0.0
    end = info.seconds if utterance.end is None else utterance.end
    if start >= info.seconds or end > info.seconds + END_TOLERANCE_SECONDS:
        raise AngerError(
            f"{utterance.name}: the segment from {start:g} s to {end:g} s runs past the file's "
            f"end at {info.seconds:.2f} s"
        )
    if end <= start:
        raise AngerError(f"end {end:g} is not after start {start:g}")
    check_segment_length(utterance.name, end - start, info)
    if utterance.channel is not None:
        check_channel(utterance.name, utterance.channel, info.channels)
    elif info.channels > 1:
        read_utterance(utterance)  # raises if the channels differ
    source = (path, utterance.channel or 1)
    return ListedSegment(utterance, location, source, start, min(end, info.seconds))
