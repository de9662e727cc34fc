"""Adapt a model with labels from half of a corpus's speakers, and test it on the other half."""

import argparse
import copy
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch

from anger.data.audio import read_utterance
from anger.data.folds import assign_speaker_groups
from anger.data.manifest import read_manifests
from anger.data.utterance import Utterance
from anger.evaluation.eer import compute_eer
from anger.experiments.site_adaptation import adapt_model
from anger.inference.call_detector import load
from anger.inference.labelled_turns import WindowedTurn, score_utterances
from anger.inference.recalibration import Sample, compute_utterance_score, select_threshold
from anger.inference.weight_update import list_adaptable_backends
from anger.models.detector import Detector
from anger.reporting.suggestions import compute_inclusion_probabilities, suggest_turns
from anger.reporting.tables import Table, format_markdown_table, format_percent
from anger.simulation.channel import Condition

FALSE_ALARM_RATE = 0.05
_HEADER = ["labels", "EER", "range", "recall at 5%", "false alarms", "recall", "printed EER"]

type Turns = list[list[WindowedTurn]]


def score_corpus(model: Detector, utterances: list[Utterance], codec: str | None) -> Turns:
    """Return the turns of each utterance after the telephone band and `codec`."""
    condition, rng, copies = Condition("test", codec), np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as directory:
        for index, utterance in enumerate(utterances):
            path = Path(directory, f"{index}.wav")
            soundfile.write(path, *condition.apply(*read_utterance(utterance), rng), "FLOAT")
            copies.append(replace(utterance, path=path, start=None, end=None, channel=None))
        return score_utterances(model, copies, list_adaptable_backends(model))


def compute_test_rates(model: Detector, turns: Turns, sample: Sample) -> list[float]:
    """Return the EER, the recall at 5% false alarms, and both rates at the model's threshold."""
    (backend,), labels = list_adaptable_backends(model), sample.labels

    def rescore_turn(turn: WindowedTurn) -> WindowedTurn:
        raw_scores = backend.score_vectors(torch.from_numpy(turn.vectors).double())
        return replace(turn, scores=model.apply_calibration(raw_scores[:, None])[:, 0].numpy())

    scores = np.array([compute_utterance_score(list(map(rescore_turn, x))) for x in turns])
    recall = np.mean(scores[labels] > select_threshold(scores, sample, FALSE_ALARM_RATE))
    flagged = scores > float(model.threshold)
    return [compute_eer(scores, labels), recall, flagged[~labels].mean(), flagged[labels].mean()]


def measure_draw(
    model: Detector, turns: Turns, corpus: Sample, label_count: int, draw: int
) -> Iterator[tuple[str, list[float]]]:
    """Yield the rates of each design. Draws 2k and 2k + 1 exchange the halves of one split."""
    speakers = np.random.default_rng(draw // 2).permutation(np.unique(corpus.groups))
    is_test = np.isin(corpus.groups, speakers[::2]) ^ bool(draw % 2)
    test = [turns[row] for row in np.flatnonzero(is_test)], corpus.select_rows(is_test)
    yield "none", [*compute_test_rates(model, *test), np.nan]

    pool = np.array([row for row in np.flatnonzero(~is_test) if turns[row]])
    scores = np.array([compute_utterance_score(turns[row]) for row in pool])
    keys = [(draw, int(row)) for row in pool]
    for design, design_scores in (("suggested", scores), ("at random", 0 * scores)):
        suggestions = suggest_turns(design_scores, keys, label_count)
        rows = pool[[suggestion.position for suggestion in suggestions]]
        weights = 1 / compute_inclusion_probabilities(suggestions)
        # Without a `speaker` column, each utterance is a call of its own.
        for suffix, groups in (("", rows), (", with speaker ids", corpus.groups[rows])):
            sample, adapted = Sample(corpus.labels[rows], groups, weights), copy.deepcopy(model)
            comparison = adapt_model(adapted, [turns[i] for i in rows], sample, FALSE_ALARM_RATE)
            rates = compute_test_rates(adapted, *test)
            printed_eer = comparison.estimates["adapted"]["EER"].value
            yield f"{label_count} {design}{suffix}", [*rates, printed_eer]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adaptation", description=__doc__)
    parser.add_argument("model", help="a model with one pooled branch")
    parser.add_argument("manifest", type=Path, help="a corpus that the model was not trained on")
    parser.add_argument("--codec", default="gsm", help="default: gsm; none keeps the audio")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a pickle of the scored corpus, to reuse")
    arguments = parser.parse_args()

    model, utterances = load(arguments.model, "cpu").model, read_manifests(arguments.manifest)
    if arguments.cache and arguments.cache.exists():
        turns = pickle.loads(arguments.cache.read_bytes())
    else:
        turns = score_corpus(
            model, utterances, None if arguments.codec == "none" else arguments.codec
        )
        if arguments.cache:
            arguments.cache.write_bytes(pickle.dumps(turns))
    labels = np.array([utterance.angry for utterance in utterances])
    corpus = Sample(labels, assign_speaker_groups(utterances), np.ones(len(labels)))
    rates: dict[str, list[list[float]]] = {}
    for draw in range(arguments.draws):
        for design, values in measure_draw(model, turns, corpus, arguments.labels, draw):
            rates.setdefault(design, []).append(values)
    rows = []
    for design, values in rates.items():
        eer, *means = (format_percent(None if np.isnan(x) else x) for x in np.mean(values, axis=0))
        eers = sorted(row[0] for row in values)
        rows.append(
            [design, eer, f"{format_percent(eers[0])} to {format_percent(eers[-1])}", *means]
        )
    title = f"{arguments.model} on held-out speakers, in percent, over {arguments.draws} draws"
    print(format_markdown_table(Table(title, _HEADER, rows)))


if __name__ == "__main__":
    main()
