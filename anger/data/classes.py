"""The mapping from a corpus's labels to the classes of a multi-class task."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from anger.data.labels import (
    PositiveLabels,
    canonicalise_text,
    check_label_mapping,
    format_label_counts,
    parse_positive_labels,
)
from anger.data.utterance import Utterance
from anger.errors import AngerError
from anger.models.backends.base import MAX_CLASSES


def list_classes(utterances: Sequence[Utterance]) -> list[str]:
    """Return the sorted, canonical labels of `utterances`."""
    names = sorted(map(canonicalise_text, {utterance.emotion for utterance in utterances}))
    names = list(dict.fromkeys(names))
    if not 2 <= len(names) <= MAX_CLASSES:
        raise AngerError(
            f"task=multiclass needs 2 to {MAX_CLASSES} different labels, not {len(names):,}"
        )
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"[\W_]", "", name) if re.search(r"[^\W\d]", name) else name].append(name)
    for first, second, *_ in (group for group in spellings.values() if len(group) > 1):
        if not {"+", "-"} & {first[-1], second[-1]}:  # such as `arousal+` and `arousal-`
            raise AngerError(
                f"labels {first!r} and {second!r} differ only in punctuation; "
                "spell them identically, or rename one"
            )
    return names


def select_target_classes(class_names: Sequence[str], positive: PositiveLabels) -> list[str]:
    """Return the classes that detection flags: `positive`, else anger, else the first class."""
    if positive:
        check_label_mapping(class_names, positive, require_all=True)
    labels = parse_positive_labels(positive)
    targets = [name for name in class_names if name in labels] or [class_names[0]]
    if len(targets) == len(class_names):
        if positive:
            raise AngerError("data.positive must leave out at least one class")
        return targets[:1]
    return targets


def assign_classes(
    utterances: Sequence[Utterance], class_names: Sequence[str], targets: Sequence[str]
) -> list[Utterance]:
    """Return `utterances` with `class_index` set, and with `angry` set for the `targets`."""
    indices = {name: index for index, name in enumerate(class_names)}
    names = [canonicalise_text(utterance.emotion) for utterance in utterances]
    if unknown := [name for name in names if name not in indices]:
        raise AngerError(
            f"the model has no class for the labels {format_label_counts(unknown)}; its classes "
            f"are {', '.join(class_names)}; remove those rows, or give data.label_column"
        )
    return [
        replace(utterance, class_index=indices[name], angry=name in targets)
        for utterance, name in zip(utterances, names, strict=True)
    ]
