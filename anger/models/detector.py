"""A detector: a calibrated, weighted sum of branches."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from anger.audio.preprocess import extract_speech
from anger.audio.vad_config import VADConfig
from anger.errors import AngerError, check_integer, check_number
from anger.features.frontend import (
    FrontEnd,
    check_sample_rate,
    extract_unpadded_features,
    unpad_waveforms,
)
from anger.models.ar import ARFilter
from anger.models.backends.base import MAX_CLASSES
from anger.models.calibration import fit_calibration
from anger.models.optional_buffers import register_optional_buffer
from anger.models.registry import build_back_end, build_front_end
from anger.settings import ModuleWithSettings

NO_SPEECH_SCORE = -100.0
MIN_SCORE = -99.0
UNKNOWN_BASELINE = -1000.0
MAX_BRANCHES = 16


class Branch(ModuleWithSettings):
    """A front end, an AR filter and a back end.

    Args:
        sample_rate: Sample rate of the front end's input, in Hz.
        frontend: The front end's `kind` and its constructor arguments.
        backend: The back end's `kind` and its constructor arguments.
        ar: Arguments of `ARFilter`. By default, frames are not filtered.
        weight: Weight in the detector's sum. With 0, the branch is only reported.
    """

    def __init__(
        self,
        sample_rate: int,
        frontend: dict[str, Any],
        backend: dict[str, Any],
        ar: dict[str, Any] | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__()
        check_number("a branch's weight", weight, 0, 1e6)
        self.weight = weight
        self.frontend = build_front_end(frontend, sample_rate)
        self.filter = ARFilter(self.frontend.features, **(ar or {"r": 0}))
        self.backend = build_back_end(backend, self.frontend)

    def forward(
        self, utterances: Sequence[Tensor], references: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Return the raw scores `(batch,)` or `(batch, classes)` of utterances.

        Args:
            utterances: The front end's `(frames, features)` for each utterance.
            references: For speaker adaptation, the same for the reference of each utterance.
        """
        if references is None:
            return self.backend(*self.pack_frames(utterances))
        return self.backend(*self.pack_frames(utterances), self.pack_frames(references))

    def pack_frames(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the back end's input: the filtered, concatenated frames and their counts."""
        frames = self.filter.filter_packed(utterances)
        return frames, torch.tensor([x.shape[0] for x in utterances], device=frames.device)


class Detector(ModuleWithSettings):
    """Scores utterances with a log-likelihood ratio. Scores above `threshold` are positive.

    With `class_names`, it gives the log posterior of each class under equal priors instead.

    Args:
        sample_rate: 8000 or 16000.
        branches: The arguments of each `Branch`, by name.
        fusion: `sum` keeps the proportions of the branch weights; `learned` fits each weight.
        speech_only: Whether audio is trimmed to its speech and normalised in level first.
        lowest_sample_rate: Audio below this rate is refused. The default is `sample_rate`.
        class_names: The classes of a multi-class detector.
        vad: Arguments of `VADConfig`, which detection and `speech_only` use to find speech.

    Attributes:
        config: The constructor arguments, which the model file stores.
        provenance: A description of the training run.
        target_labels: The labels of the positive class; None means the default labels of anger.
        target_name: The name that outputs give to the positive class.
    """

    weights: Tensor  # (1 + branches, branches): the whole detector, then each branch alone
    biases: Tensor  # (1 + branches,) or (classes, 1 + branches)
    threshold: Tensor
    baseline: Tensor  # the median score of the negatives behind `threshold`, or `UNKNOWN_BASELINE`

    def __init__(
        self,
        sample_rate: int,
        branches: dict[str, dict[str, Any]],
        fusion: str = "sum",
        speech_only: bool = False,
        lowest_sample_rate: int | None = None,
        class_names: list[str] | None = None,
        vad: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_integer("the number of branches", len(branches), 1, MAX_BRANCHES)
        if fusion not in ("sum", "learned"):
            raise AngerError(f"detector.fusion must be sum or learned, not {fusion!r}")
        self.vad = VADConfig.parse_values(vad or {})
        self.config: dict[str, Any] = {
            "sample_rate": sample_rate,
            "branches": branches,
            "fusion": fusion,
            "speech_only": speech_only,
            "lowest_sample_rate": lowest_sample_rate,
            "vad": asdict(self.vad),
        }
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.class_axis = () if class_names is None else (len(class_names),)
        if class_names is not None:
            check_integer("the number of classes", len(class_names), 2, MAX_CLASSES)
            self.config["class_names"] = self.class_names
            branches = {
                name: settings | {"backend": settings["backend"] | {"classes": len(class_names)}}
                for name, settings in branches.items()
            }
        self.lowest_sample_rate = lowest_sample_rate or sample_rate
        check_sample_rate(sample_rate)
        check_sample_rate(self.lowest_sample_rate)
        self.provenance: dict[str, Any] = {}
        self.target_labels = self.class_names and self.class_names[:1]
        self.target_name = self.target_labels[0] if self.target_labels else "angry"
        self.sample_rate, self.fusion, self.speech_only = sample_rate, fusion, speech_only
        self.names = list(branches)
        self.branches: Sequence[Branch] = nn.ModuleList(  # type: ignore[assignment]
            Branch(sample_rate, **settings) for settings in branches.values()
        )
        if not any(branch.weight for branch in self.branches):
            raise AngerError("at least one branch needs a weight above 0")
        fused = torch.tensor([[branch.weight for branch in self.branches]], dtype=torch.float32)
        self.register_buffer("weights", torch.cat([fused, torch.ones_like(fused[0]).diag()]))
        self.register_buffer("biases", fused.new_zeros(*self.class_axis, 1 + len(branches)))
        self.register_buffer("threshold", fused.new_zeros(()))
        register_optional_buffer(self, "baseline", fused.new_full((), UNKNOWN_BASELINE))

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Score `(batch, samples)` waveforms at `sample_rate`, of `lengths` `(batch,)` samples.

        With `speech_only`, only their speech is scored, as in evaluation and detection, and a
        waveform without speech gets `NO_SPEECH_SCORE`.
        """
        if not self.speech_only:
            return self._score_waveforms(waveforms, lengths)
        rows = unpad_waveforms(waveforms, lengths)
        clips = [extract_speech(row, self.sample_rate, self.vad) for row in rows]
        scores = self.biases.new_full((len(clips), *self.class_axis), NO_SPEECH_SCORE)
        if indices := [index for index, clip in enumerate(clips) if len(clip)]:
            padded = pad_sequence([clips[index] for index in indices], batch_first=True)
            lengths = torch.tensor([len(clips[index]) for index in indices])
            scores[indices] = self._score_waveforms(padded, lengths).to(scores)
        return scores

    def _score_waveforms(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        return self.score(
            lambda frontend: extract_unpadded_features(frontend, waveforms, lengths), len(waveforms)
        )

    def score(self, features: Callable[[FrontEnd], Sequence[Tensor]], batch: int) -> Tensor:
        """Score `batch` utterances, whose frames `features` computes with a given front end."""
        zeros = self.biases.new_zeros(batch, *self.class_axis)
        raw_scores = [
            branch(features(branch.frontend)) if branch.weight else zeros
            for branch in self.branches
        ]
        return self.apply_calibration(torch.stack(raw_scores, dim=-1))[..., 0]

    def get_target_scores(self, scores: Tensor) -> Tensor:
        """Return the log odds `(batch,)` of the target, given the result of `forward`."""
        if self.class_names is None:
            return scores
        is_target = [name in (self.target_labels or ()) for name in self.class_names]
        mask = torch.tensor(is_target, device=scores.device)
        return scores[:, mask].logsumexp(1) - scores[:, ~mask].logsumexp(1)

    def apply_calibration(self, raw_scores: Tensor) -> Tensor:
        """Map raw scores `(batch, ..., branches)` to calibrated `(batch, ..., 1 + branches)`."""
        # Not a matrix product, which autocast would run in low precision.
        fused = (raw_scores[..., None, :] * self.weights).sum(-1) + self.biases
        return (fused.log_softmax(1) if self.class_names else fused).clamp(min=MIN_SCORE)

    def fit_calibration(
        self, raw_scores: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray
    ) -> None:
        """Fit `weights` and `biases` to new speakers' raw scores `(utterances, ..., branches)`."""
        branch_weights = np.array([branch.weight for branch in self.branches], float)
        identity = np.eye(len(branch_weights))
        fused = branch_weights[None] if self.fusion == "sum" else identity[branch_weights > 0]
        for row, inputs in enumerate([fused, *identity[:, None]]):
            slopes, bias = fit_calibration(raw_scores @ inputs.T, labels, sample_weights)
            self.weights[row] = torch.from_numpy(slopes @ inputs)
            self.biases[..., row] = torch.as_tensor(bias)

    def get_pinned_config(self) -> dict[str, Any]:
        """Return `config` with the revision and digest of all pretrained weights filled in."""
        branches = {
            name: settings | {"frontend": settings["frontend"] | b.frontend.get_weights_identity()}
            for (name, settings), b in zip(
                self.config["branches"].items(), self.branches, strict=True
            )
        }
        return self.config | {"branches": branches}
