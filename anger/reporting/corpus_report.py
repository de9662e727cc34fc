"""Statistics of a corpus, including those of Neiberg and Elenius (2008), section 2.2.

A dialog is encoded as a string with one class letter per turn, so that patterns are string tests.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import mean, median

from anger.data.utterance import Utterance
from anger.reporting.tables import Table

NEUTRAL, EMPHATIC, NEGATIVE = "n", "e", "N"
_CLASS_NAMES = {NEUTRAL: "neutral", EMPHATIC: "emphatic", NEGATIVE: "negative"}
_MAX_PLOTTED_TURNS = 20

_PATTERNS: dict[str, Callable[[str], bool]] = {
    "are always negative": lambda turns: set(turns) == {NEGATIVE},
    "start with a negative turn": lambda turns: turns.startswith(NEGATIVE),
    "have just one negative turn": lambda turns: turns.count(NEGATIVE) == 1,
    "end with a negative turn": lambda turns: turns.endswith(NEGATIVE),
    "end with 2 negative turns": lambda turns: turns.endswith(2 * NEGATIVE),
    "end with 3 negative turns": lambda turns: turns.endswith(3 * NEGATIVE),
    "calm down and end neutral": lambda turns: turns.endswith(NEUTRAL),
    "have an emphatic turn somewhere before a negative one": (
        lambda turns: EMPHATIC in turns[: turns.rindex(NEGATIVE)]
    ),
    "have an emphatic turn just before a negative one": lambda turns: EMPHATIC + NEGATIVE in turns,
}


def encode_dialogs(utterances: Sequence[Utterance]) -> list[str]:
    """Return the class letters of each dialog, ordered by turn. Equal turn numbers are merged."""
    dialogs: dict[str, dict[int, str]] = defaultdict(lambda: defaultdict(str))
    for utterance in utterances:
        if utterance.dialog and utterance.turn is not None:
            dialogs[utterance.dialog][utterance.turn] += _classify_utterance(utterance)
    return [
        "".join(_merge_classes(turns[turn]) for turn in sorted(turns)) for turns in dialogs.values()
    ]


def compute_pattern_fractions(dialogs: Sequence[str]) -> dict[str, float]:
    """Return the fraction of negative `dialogs` that match each pattern; empty without any."""
    negative = [turns for turns in dialogs if NEGATIVE in turns]
    return {name: mean(map(matches, negative)) for name, matches in _PATTERNS.items() if negative}


def compute_length_distributions(dialogs: Sequence[str]) -> dict[str, list[float]]:
    """Return, for each class that occurs, the fraction of its `dialogs` with 1 to 20 turns."""
    distributions = {}
    for letter, name in _CLASS_NAMES.items():
        if counts := Counter(len(turns) for turns in dialogs if _merge_classes(turns) == letter):
            lengths = range(1, _MAX_PLOTTED_TURNS + 1)
            distributions[name] = [counts[length] / counts.total() for length in lengths]
    return distributions


def build_size_table(
    corpus: Sequence[tuple[Utterance, float]], field: str, heading: str, target: str
) -> Table:
    """Tabulate utterance counts and hours.

    Args:
        corpus: Utterances with their durations in seconds.
        field: The `Utterance` attribute to group by.
        heading: The name of the first column.
        target: The name of the positive class.
    """
    groups = defaultdict(list)
    for utterance, seconds in corpus:
        groups[getattr(utterance, field) or "(none)"].append((utterance, seconds))
    rows = []
    for name, group in [*sorted(groups.items()), ("all", corpus)]:
        positive_count = sum(utterance.angry for utterance, _ in group)
        hours = sum(seconds for _, seconds in group) / 3600
        count = _format_count(len(group), len(corpus))
        rows.append([name, count, f"{positive_count:,}", f"{hours:.3f}"])
    return Table("", [heading, "utterances", target, "hours"], rows)


def build_dialog_tables(utterances: Sequence[Utterance], dialogs: Sequence[str]) -> list[Table]:
    """Tabulate sizes, classes and patterns; `dialogs` is `encode_dialogs(utterances)`."""
    lengths = [len(turns) for turns in dialogs]
    size_rows = [
        ["dialogs", f"{len(dialogs):,}"],
        ["utterances", f"{len(utterances):,}"],
        ["mean turns per dialog", f"{mean(lengths):.1f}"],
        ["median turns", f"{median(lengths):g}"],
        ["most turns", f"{max(lengths):,}"],
    ]
    if unassigned_count := sum(not u.dialog or u.turn is None for u in utterances):
        size_rows.append(["utterances with no dialog or turn", f"{unassigned_count:,}"])

    class_counts = {"utterances": Counter(map(_classify_utterance, utterances))}
    for split in sorted({u.split for u in utterances} - {""}):
        letters = (_classify_utterance(u) for u in utterances if u.split == split)
        class_counts[f"  in {split}"] = Counter(letters)
    class_counts["dialogs"] = Counter(map(_merge_classes, dialogs))
    class_rows = [
        [name, *(_format_count(counts[letter], counts.total()) for letter in _CLASS_NAMES)]
        for name, counts in class_counts.items()
    ]

    pattern_rows = [
        [name, f"{fraction:.0%}"] for name, fraction in compute_pattern_fractions(dialogs).items()
    ]
    tables = [
        Table("", ["size", ""], size_rows),
        Table("", ["class", *_CLASS_NAMES.values()], class_rows),
        Table("", ["negative dialogs that", "fraction"], pattern_rows),
    ]
    return [table for table in tables if table.rows]


def _classify_utterance(utterance: Utterance) -> str:
    if utterance.angry:
        return NEGATIVE
    return EMPHATIC if utterance.emotion == "emphatic" else NEUTRAL


def _merge_classes(letters: str) -> str:
    return next(letter for letter in (NEGATIVE, EMPHATIC, NEUTRAL) if letter in letters)


def _format_count(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})"
