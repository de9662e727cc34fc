"""The TensorBoard summaries that Lightning's logger interface does not cover."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from anger import __version__
from anger.evaluation.results import BinaryResults
from anger.models.detector import Detector
from anger.models.gmm.model import DiagonalGMM


def write_summaries(
    writer: Any,
    hyperparameters: Mapping[str, Any],
    detectors: Sequence[Detector],
    images: Mapping[str, bytes],
) -> None:
    """Write the hyperparameters, the PNG `images` and, with one step per fold, the GMM weights."""
    for fold_index, detector in enumerate(detectors):
        for branch_name, branch in zip(detector.names, detector.branches, strict=True):
            for name, gmm in branch.backend.named_children():
                if isinstance(gmm, DiagonalGMM):
                    tag = f"occupancy/{branch_name}/{name}"
                    writer.add_histogram(tag, gmm.weights, fold_index, bins="auto")
    writer.add_text("anger", __version__)  # also reopens the file if the logger has closed it
    for tag, png in images.items():
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]))
    # Without an experiment summary, TensorBoard shows the keys and metrics of all runs.
    writer.file_writer.add_summary(hparams_pb(dict(hyperparameters)))


def write_score_histograms(writer: SummaryWriter, results: BinaryResults) -> None:
    """Write a histogram of the scores of each condition and class."""
    for condition, scores in results.scores.items():
        has_speech = results.get_speech_mask(condition)
        for name, mask in (("anger", results.angry), ("other", ~results.angry)):
            if len(values := scores[mask & has_speech, 0]):
                writer.add_histogram(f"scores/{condition}/{name}", values, 0, bins=40)
