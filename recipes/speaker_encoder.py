"""Train the shipped speaker encoder, with a speaker's emotion as a nuisance variable."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from scipy.linalg import eigh
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from anger.files import write_bytes
from anger.inference.speaker_encoder import (
    BAND_COUNT,
    EMBEDDING_SIZE,
    STATISTIC_COUNT,
    WEIGHTS_PATH,
    SpeakerEncoder,
    compute_power_spectra,
    design_filter_bank,
)
from anger.simulation.band import TELEPHONE_SAMPLE_RATE
from anger.simulation.codecs import apply_codec
from recipes.speaker_data import Clip, read_clips, read_split

# Speakers per batch.
BATCH_SPEAKERS = {"cremad": 14, "banglaser": 5, "speechocean": 6, "harper": 7}
_CLIPS_PER_SPEAKER = 4
_CROP_FRAMES = (48, 72, 105)
_WARPS = np.exp(np.linspace(-0.14, 0.14, 5))  # each makes a new speaker
_HEAD_SIZE = 96
_PROBE_EPOCHS = 6
# Sampled sessions and weight of each corpus in the discriminants. Only harper has real calls.
_DISCRIMINANT_SESSIONS = {"cremad": 300, "banglaser": 150, "speechocean": 150, "harper": 400}
_DISCRIMINANT_WEIGHTS = {"cremad": 1, "banglaser": 1, "speechocean": 1, "harper": 6}
_SHRINKAGE = 0.3
_TEMPERATURE, _MARGIN = 0.07, 0.15
_POWER_TABLE = (10 ** ((np.arange(256) - 255) / 30)).astype(np.float32)  # steps of 1/3 dB


type Session = list[tuple[np.ndarray, bool]]  # uint8 spectra (bins, frames), and whether angry


def build_sessions(
    clips: Iterable[Clip], rng: np.random.Generator
) -> dict[str, list[list[Session]]]:
    """Return each corpus's speakers, each a list of sessions. Half the clips pass through GSM."""
    sessions: dict[tuple[str, str, str], Session] = defaultdict(list)
    for clip in clips:
        if len(clip.samples) < TELEPHONE_SAMPLE_RATE / 2 or not clip.samples.any():
            continue
        samples = 0.5 * clip.samples / np.abs(clip.samples).max()
        samples = apply_codec(samples, "gsm") if rng.random() < 0.5 else samples
        spectra = compute_power_spectra(samples, TELEPHONE_SAMPLE_RATE)
        levels = spectra[8:].sum(axis=0)
        first, last = np.flatnonzero(levels > levels.max() / 100)[[0, -1]]
        spectra = spectra[:, max(first - 4, 0) : last + 8]
        codes = np.rint(255 + 30 * np.log10(spectra / spectra.max() + 1e-12)).clip(0, 255)
        sessions[clip[:3]].append((codes.astype(np.uint8), clip.emotion == "anger"))
    speakers: dict[str, dict[str, list[Session]]] = defaultdict(dict)
    for (corpus, speaker, _), session in sessions.items():
        if len(session) >= _CLIPS_PER_SPEAKER - 1:
            speakers[corpus].setdefault(speaker, []).append(session)
    return {corpus: list(by_speaker.values()) for corpus, by_speaker in speakers.items()}


def sample_speaker(
    session: Session, frame_count: int, warp: float, is_band_limited: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return band powers (clips, bands, frames) with one frequency `warp` and one random line."""
    weights = np.array([3.0 if is_angry else 1.0 for _, is_angry in session])
    crops, is_small = [], len(session) < _CLIPS_PER_SPEAKER
    for index in rng.choice(len(session), _CLIPS_PER_SPEAKER, is_small, weights / weights.sum()):
        codes = session[index][0]
        start = rng.integers(max(codes.shape[1] - frame_count, 0) + 1)
        crops.append(codes.take(range(start, start + frame_count), axis=1, mode="wrap"))
    powers = design_filter_bank(warp) @ _POWER_TABLE.take(np.stack(crops))
    bands = np.linspace(0, 1, BAND_COUNT, dtype=np.float32)[:, None]
    log_response = sum(rng.normal(0, 0.3) * np.cos(np.pi * order * bands) for order in (1, 2, 3))
    if is_band_limited:
        log_response -= 9 * (1 - bands / 0.1).clip(0) ** 0.5 + 9 * (bands > 0.975)
    powers *= np.exp(log_response)
    shape = (_CLIPS_PER_SPEAKER, 1, 1)
    noise_shapes = np.exp(rng.uniform(-5, 0, shape) * bands)
    noise_shapes *= 10 ** -rng.uniform(2, 5, shape) / noise_shapes.mean(axis=1, keepdims=True)
    noise_shapes *= powers.mean(axis=(1, 2), keepdims=True)
    noise = rng.standard_exponential(powers.shape, np.float32)
    return powers + noise_shapes.astype(np.float32) * noise


def compute_contrastive_loss(embeddings: Tensor) -> Tensor:
    """Contrast each same-speaker pair of `embeddings` (clips, features) with all other speakers."""
    speakers = torch.arange(len(embeddings)) // _CLIPS_PER_SPEAKER
    is_same = speakers[:, None] == speakers
    logits = embeddings @ embeddings.T / _TEMPERATURE
    negatives = logits.masked_fill(is_same, -torch.inf).logsumexp(1, keepdim=True)
    losses = functional.softplus(negatives - logits + _MARGIN / _TEMPERATURE)
    return losses[is_same & ~torch.eye(len(embeddings), dtype=torch.bool)].mean()


def compute_margin_loss(embeddings: Tensor, centres: Tensor, classes: Tensor) -> Tensor:
    """Classify `embeddings` (clips, features) by cosine with `centres` (classes, features)."""
    cosines = embeddings @ functional.normalize(centres).T
    margins = _MARGIN * functional.one_hot(classes, len(centres))
    return functional.cross_entropy((cosines - margins) / _TEMPERATURE, classes)


def train_encoder(
    corpora: dict[str, list[list[Session]]], step_count: int, rng: np.random.Generator
) -> SpeakerEncoder:
    """Train a new encoder's layers on the result of `build_sessions`, through a temporary head."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    encoder = SpeakerEncoder()
    head = nn.Sequential(nn.BatchNorm1d(STATISTIC_COUNT), nn.Linear(STATISTIC_COUNT, _HEAD_SIZE))
    speakers = [sessions for corpus in BATCH_SPEAKERS for sessions in corpora[corpus]]
    corpus_names = np.array([corpus for corpus in BATCH_SPEAKERS for _ in corpora[corpus]])
    centres = nn.Parameter(0.05 * torch.randn(len(speakers) * len(_WARPS), _HEAD_SIZE))
    parameters = [*encoder.parameters(), *head.parameters(), centres]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, step_count, pct_start=0.1)
    for _ in (progress := trange(step_count, mininterval=20)):
        frame_count, is_band_limited = int(rng.choice(_CROP_FRAMES)), rng.random() < 0.5
        batch, classes = [], []
        for corpus, count in BATCH_SPEAKERS.items():
            warp_index = rng.integers(len(_WARPS))  # a shared warp makes harder negative pairs
            for index in rng.choice(np.flatnonzero(corpus_names == corpus), count, replace=False):
                session = speakers[index][rng.integers(len(speakers[index]))]
                batch.append(
                    sample_speaker(session, frame_count, _WARPS[warp_index], is_band_limited, rng)
                )
                classes += [index * len(_WARPS) + warp_index] * _CLIPS_PER_SPEAKER
        statistics = encoder(torch.from_numpy(np.concatenate(batch)))[:, 0]
        embeddings = functional.normalize(head(statistics))
        loss = compute_contrastive_loss(embeddings)
        loss = loss + compute_margin_loss(embeddings, centres, torch.tensor(classes))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return encoder.eval()


@torch.no_grad()
def fit_discriminants(
    encoder: SpeakerEncoder, corpora: dict[str, list[list[Session]]], rng: np.random.Generator
) -> None:
    """Fit `encoder.centre` and `encoder.projection` by linear discriminant analysis.

    These separate unseen voices better than the training head, which fits the training speakers.
    """
    moments = []
    for corpus, count in _DISCRIMINANT_SESSIONS.items():
        groups = []
        for index in rng.integers(len(corpora[corpus]), size=count):
            session = corpora[corpus][index][rng.integers(len(corpora[corpus][index]))]
            powers = sample_speaker(session, 78, rng.choice(_WARPS[1:-1]), corpus != "harper", rng)
            groups.append(encoder(torch.from_numpy(powers))[:, 0].double().numpy())
        means = np.mean(groups, axis=1)
        residuals = np.concatenate(groups - means[:, None])
        moments.append((means.mean(axis=0), np.cov(residuals.T), np.cov(means.T)))
    weights = [_DISCRIMINANT_WEIGHTS[corpus] for corpus in _DISCRIMINANT_SESSIONS]
    centre, within, between = (np.average(x, 0, weights) for x in zip(*moments, strict=True))
    vectors = eigh(between, within + np.diag(_SHRINKAGE * within.diagonal() + 1e-6))[1]
    encoder.centre.copy_(torch.from_numpy(centre))
    encoder.projection.copy_(torch.from_numpy(vectors[:, -EMBEDDING_SIZE:]))


@torch.no_grad()
def fit_arousal_probe(
    encoder: SpeakerEncoder, corpora: dict[str, list[list[Session]]], rng: np.random.Generator
) -> None:
    """Fit `encoder.arousal_weights` by ridge regression of anger, within each speaker."""
    sessions = [s for corpus in corpora.values() for (s, *_) in corpus if any(x[1] for x in s)]
    inputs, targets = [], []
    for session in sessions * _PROBE_EPOCHS:
        settings = (_CROP_FRAMES[-1], rng.choice(_WARPS), rng.random() < 0.5, rng)
        subsets = [[clip for clip in session if clip[1] == label] for label in (False, True)]
        powers = np.concatenate([sample_speaker(subset, *settings) for subset in subsets])
        statistics = encoder(torch.from_numpy(powers))[:, 0]
        inputs.append(statistics - statistics.mean(0))
        targets.append(torch.tensor([-0.5, 0.5]).repeat_interleave(_CLIPS_PER_SPEAKER))
    features = torch.cat(inputs)
    covariance = features.T @ features
    covariance += torch.diag(_SHRINKAGE * covariance.diagonal() + 1e-3)
    encoder.arousal_weights.copy_(torch.linalg.solve(covariance, features.T @ torch.cat(targets)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.speaker_encoder", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="has NAME/manifest.csv per corpus")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    clips = (
        clip
        for corpus in BATCH_SPEAKERS
        for clip in read_clips(arguments.data, corpus, read_split(arguments.data, corpus, "train"))
    )
    corpora = build_sessions(clips, np.random.default_rng(0))
    encoder = train_encoder(corpora, arguments.steps, np.random.default_rng(1))
    fit_arousal_probe(encoder, corpora, np.random.default_rng(2))
    fit_discriminants(encoder, corpora, np.random.default_rng(3))
    write_bytes(arguments.output, save(encoder.half().state_dict()))


if __name__ == "__main__":
    main()
