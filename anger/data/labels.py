"""The mapping from a corpus's labels to the positive class, which is anger by default."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from anger.data.utterance import Utterance
from anger.errors import AngerError

DEFAULT_POSITIVE = ["anger", "angry", "negative", "frustrated", "1", "true"]
DEFAULT_TARGET = "angry"
SPREADSHEET_ERROR = re.compile(r"#.*[!?]")

# The value of `data.positive` or `--positive`. YAML parses some labels as numbers or booleans.
PositiveLabels = Sequence[object] | str | int | None

_ANGER_SYNONYMS = {
    *("annoyance", "annoyed", "enraged", "furious", "fury", "irate"),
    *("irritated", "irritation", "mad", "rage", "upset", "yes"),
}
_NEGATED_WORD = re.compile(r"\b(?:not|non|no|un)\W*\w+")
_MIN_ABBREVIATION_LENGTH = 3
_MIN_SIMILARITY = 0.75
_OPTION_HINT = "data.positive=[A,B] or --positive A --positive B"


def canonicalise_text(text: str) -> str:
    """Undo what spreadsheets change in `text`: case, Unicode form and an integer's zeros."""
    text = unicodedata.normalize("NFKC", text).casefold()
    integer = re.fullmatch(r"\+?0*(\d+)(?:[.,]0+)?(?:e\+0+)?", text)
    return integer[1] if integer else text


def parse_positive_labels(positive: PositiveLabels) -> set[str]:
    """Return the canonical labels that `positive` matches; `DEFAULT_POSITIVE` if it is None."""
    entries = _list_entries(positive) or DEFAULT_POSITIVE
    return {label for entry in entries for label in _list_spellings(entry)}


def get_target_name(positive: PositiveLabels) -> str:
    """Return the display name of the positive class.

    It is "angry" if `positive` is None or includes a label of `DEFAULT_POSITIVE`, and otherwise
    the labels joined by "/".
    """
    if parse_positive_labels(positive) & set(DEFAULT_POSITIVE):
        return DEFAULT_TARGET
    return "/".join(_list_entries(positive))


def is_positive_label(label: str, positive_labels: set[str]) -> bool:
    """Return whether `label` is among `positive_labels`, from `parse_positive_labels`.

    Raises:
        AngerError: `label` is corrupt, so it could be a positive label.
    """
    canonical = canonicalise_text(label)
    if canonical in positive_labels:
        return True
    if SPREADSHEET_ERROR.fullmatch(label):
        raise AngerError(f"label {label!r} is a spreadsheet error value")
    if re.search(r"[\x00-\x1f\u200b\ufeff]", label):
        raise AngerError(f"label {label!r} contains invisible characters; remove them")
    word = re.sub(r"^\W+|\W+$", "", canonical)
    if word.isalpha() and word in positive_labels:
        raise AngerError(
            f"label {label!r} differs from {word!r} only in punctuation; correct it, or list the "
            f"positive labels with {_OPTION_HINT}"
        )
    return False


def check_label_mapping(labels: Sequence[str], positive: PositiveLabels, require_all: bool) -> None:
    """Check that `positive` maps the labels of a corpus as the user intends.

    Args:
        labels: Every label cell of the corpus.
        positive: The positive labels, or None for `DEFAULT_POSITIVE`.
        require_all: Whether the user chose `positive` for this corpus.

    Raises:
        AngerError: An entry that the user chose matches no label, or the user chose none and a
            negative label could be positive.
    """
    canonical = {label: canonicalise_text(label) for label in dict.fromkeys(labels)}
    if require_all and (entries := _list_entries(positive)):
        found = set(canonical.values())
        if unmatched := [entry for entry in entries if not _list_spellings(entry) & found]:
            raise AngerError(
                f"data.positive or --positive lists {_quote_labels(unmatched)}, which no "
                f"utterance has; the labels are {format_label_counts(labels)}"
            )
        return
    positive_labels = parse_positive_labels(positive)
    suspects = _find_ambiguous_labels(set(canonical.values()), positive_labels)
    if ambiguous := [label for label in canonical if canonical[label] in suspects]:
        raise AngerError(
            f"cannot tell whether {_quote_labels(ambiguous)} should count as "
            f"{get_target_name(positive)}; the labels are {format_label_counts(labels)}; "
            f"list all positive ones with {_OPTION_HINT}"
        )


def check_has_positive(utterances: Sequence[Utterance], positive: PositiveLabels) -> None:
    """Raise `AngerError` if none of `utterances`, labelled with `positive`, is positive."""
    if not any(u.angry for u in utterances):
        raise AngerError(
            f"no label counts as {get_target_name(positive)}; the labels are "
            f"{format_label_counts(u.emotion for u in utterances)}; "
            f"list the positive ones with {_OPTION_HINT}"
        )


def apply_target_labels(
    utterances: Sequence[Utterance], positive: PositiveLabels, *, require_all: bool = True
) -> list[Utterance]:
    """Return `utterances` with `angry` set from `emotion`, checked as a manifest's labels are.

    Args:
        utterances: A named corpus.
        positive: The positive labels, or None for `DEFAULT_POSITIVE`.
        require_all: Whether every entry of `positive` must match an utterance. Pass False for
            labels that come from a model file.
    """
    positive_labels = parse_positive_labels(positive)
    check_label_mapping([u.emotion for u in utterances], positive, require_all)
    result = [replace(u, angry=is_positive_label(u.emotion, positive_labels)) for u in utterances]
    check_has_positive(result, positive)
    return result


def describe_labels(utterances: Sequence[Utterance], target: str = DEFAULT_TARGET) -> str:
    """List every label by class: `angry: anger (127); not angry: boredom (81), neutral (79)`."""
    if any(u.class_index is not None for u in utterances):
        return format_label_counts(u.emotion for u in utterances)
    positives = format_label_counts(u.emotion for u in utterances if u.angry)
    negatives = format_label_counts(u.emotion for u in utterances if not u.angry)
    return f"{target}: {positives}; not {target}: {negatives}"


def _list_entries(positive: PositiveLabels) -> list[str]:
    entries = [positive] if isinstance(positive, str | int | float) else positive or []
    # In the C locale, non-ASCII bytes of a command-line argument arrive as surrogates.
    return [
        str(entry).encode(errors="surrogateescape").decode(errors="replace").strip()
        for entry in entries
    ]


def _list_spellings(entry: str) -> set[str]:
    # YAML parses `yes` and `no` as booleans, which `str` writes with a capital.
    return {canonicalise_text(entry), *{"True": ["yes"], "False": ["no"]}.get(entry, [])}


def _find_ambiguous_labels(labels: set[str], positive_labels: set[str]) -> set[str]:
    """Return the negative `labels` that resemble a positive one or make class numbers unclear."""
    negatives = labels - positive_labels
    numbers = {label for label in negatives if re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", label)}
    is_binary = len(numbers) == 1 and re.fullmatch(r"0|-1([.,]0+)?(e\+0+)?", min(numbers))
    ambiguous = numbers if "1" in positive_labels and not is_binary else set()
    positive_words = {label for label in positive_labels if re.search(r"[^\W\d]", label)}
    synonyms = _ANGER_SYNONYMS if positive_labels & set(DEFAULT_POSITIVE) else set()
    for label in negatives:
        words = re.findall(r"[^\W\d]+", _NEGATED_WORD.sub(" ", label.replace("_", " ")))
        if any(word in synonyms or _is_similar_word(word, positive_words) for word in words):
            ambiguous.add(label)
    return ambiguous


def _is_similar_word(word: str, candidates: set[str]) -> bool:
    """Return whether `word` abbreviates, contains or misspells one of `candidates`."""
    return len(word) >= _MIN_ABBREVIATION_LENGTH and (
        any(
            other.startswith(word) or (other in word and len(other) >= _MIN_ABBREVIATION_LENGTH)
            for other in candidates
        )
        or bool(get_close_matches(word, candidates, cutoff=_MIN_SIMILARITY))
    )


def _quote_labels(labels: Iterable[str]) -> str:
    return ", ".join(map(repr, labels))


def format_label_counts(labels: Iterable[str]) -> str:
    """List the distinct `labels` with their counts, the most frequent first."""
    counts = Counter(labels).most_common()
    return ", ".join(f"{label} ({count:,})" for label, count in counts) or "none"
