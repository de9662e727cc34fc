"""One run of `train` or `evaluate`, from its config to its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from anger.data.adaptation import find_references
from anger.data.digests import compute_code_digest, compute_digest, compute_file_digest
from anger.data.labels import describe_labels
from anger.errors import AngerError
from anger.experiments import builders, format_1
from anger.experiments.builders import Corpus
from anger.experiments.config import RUNTIME_KEYS, Command, ExperimentConfig
from anger.experiments.outputs import create_evaluation_outputs, create_training_outputs
from anger.experiments.run_directory import RunDirectory, acquire_lock
from anger.models.detector import Detector
from anger.models.serialization import load_model, locate_model
from anger.plugins import import_plugins, list_source_digests
from anger.training.context import RunContext, TensorCache
from anger.training.dataset import FeatureDataset
from anger.training.trainer import ScheduleRunner


@dataclass
class SharedState:
    """What the jobs of a sweep reuse within one process."""

    corpora: dict[str, Corpus] = field(default_factory=dict)
    frame_cache: TensorCache = field(default_factory=TensorCache)
    printed_lines: set[str] = field(default_factory=set)


class Job(NamedTuple):
    """A request to run a command.

    Attributes:
        command: `train` or `evaluate`.
        config: The validated config.
        values: The resolved config with all its groups, for reports and loggers.
        instantiate: Returns the objects of `logger` or `callbacks`, given the log directory.
        print_status: Prints a line for the user.
        is_in_sweep: Whether the job gets a subdirectory of `output_dir`, and reuses its result.
    """

    command: Command
    config: ExperimentConfig
    values: Mapping[str, Any]
    instantiate: Callable[[str, Path], list[Any]]
    print_status: Callable[[str], None]
    is_in_sweep: bool = False


class JobResult(NamedTuple):
    """Where a job's outputs are, and whether an earlier run wrote them."""

    directory: RunDirectory
    is_reused: bool


def run_experiment(job: Job, shared: SharedState) -> JobResult | None:
    """Train a detector or evaluate one, and write the outputs. Only rank 0 returns a result."""
    command, config = job.command, job.config
    import_plugins(config.plugins)
    model = load_model(config.model) if config.model else None
    corpus = builders.load_corpus(config, model, shared.corpora)
    context, datasets = _build_context(command, config, corpus, model, shared.frame_cache)

    directory = _locate_directory(job, context, datasets)
    old_fingerprints = format_1.compute_format_1_fingerprints(job.values, datasets)
    root = Path(config.output_dir).expanduser()
    if old_checkpoint := format_1.find_format_1_checkpoint(root, command, old_fingerprints):
        config = format_1.select_format_1_training(config)
        context, _ = _build_context(command, config, corpus, model, shared.frame_cache)
        directory.checkpoint_path, directory.code_digest = old_checkpoint, "format 1"

    loggers, callbacks = (
        job.instantiate(k, directory.log_directory) for k in ("logger", "callbacks")
    )
    runner = ScheduleRunner(config, directory.checkpoint_path, loggers, callbacks)
    if not runner.is_main_rank:
        runner.run_schedule(context, job.print_status)
        return None

    # Two jobs of a sweep that differ in runtime keys only have the same directory.
    with acquire_lock(directory.log_directory, wait=job.is_in_sweep):
        _print_corpus(job, corpus, shared.printed_lines)
        if job.is_in_sweep and not config.overwrite and directory.is_up_to_date():
            return JobResult(directory, is_reused=True)
        format_1.adopt_format_1_results(directory, old_fingerprints)
        model_paths = [locate_model(config.model)] if config.model else []
        directory.prepare_outputs(config.overwrite, [*corpus.manifests, *model_paths])

        runner.run_schedule(context, job.print_status)

        create_outputs = (
            create_training_outputs if command == "train" else create_evaluation_outputs
        )
        directory.write_result(
            create_outputs(config, job.values, corpus, context, runner), job.values
        )
    runner.raise_pending_signals()
    return JobResult(directory, is_reused=False)


def _build_context(
    command: Command,
    config: ExperimentConfig,
    corpus: Corpus,
    model: Detector | None,
    frame_cache: TensorCache,
) -> tuple[RunContext, dict[str, FeatureDataset]]:
    """Return the context, and its datasets by test condition, with the training one under ""."""
    if model and command == "train":
        raise AngerError("model= is for evaluate; train starts from an experiment")
    test_variants = builders.build_test_variants(config) if command == "evaluate" else {}
    train_variants = [] if model else builders.build_train_variants(config)
    detector = model or builders.build_detector(
        config, corpus, [*train_variants, *test_variants.values()]
    )
    references = None
    if config.speaker_adaptation:
        if not all(branch.backend.supports_references for branch in detector.branches):
            raise AngerError("speaker_adaptation needs pooled features: experiment=neiberg2008_lda")
        references = find_references(corpus.utterances)
    corpus_count = len({utterance.corpus for utterance in corpus.utterances})
    if config.corpus_weights and len(config.corpus_weights) != corpus_count:
        raise AngerError(f"corpus_weights needs {corpus_count} numbers, one for each manifest")

    store = builders.create_store(corpus, detector)
    variants = {name: [variant] for name, variant in test_variants.items()}
    variants |= {"": train_variants} if train_variants else {}
    weights = config.corpus_weights, config.copy_weight
    datasets = {
        name: FeatureDataset(store, own_variants, config.batch_frames, references, *weights)
        for name, own_variants in variants.items()
    }
    folds = builders.create_folds(command, config, corpus, references)
    test_datasets = {name: datasets[name] for name in test_variants}
    teacher = None if model else builders.build_teacher(config, corpus, detector, datasets[""])
    context = RunContext(
        config, detector, folds, datasets.get(""), test_datasets, frame_cache, teacher
    )
    return context, datasets


def _locate_directory(
    job: Job, context: RunContext, datasets: Mapping[str, FeatureDataset]
) -> RunDirectory:
    """Fingerprint the run. Paths count through the content that they point to."""
    config, store = job.config, context.datasets[0].store
    by_content = {"augment", "channel", "data", "detector", "model", "plugins"}
    fingerprint = compute_digest(
        config.model_dump(exclude=RUNTIME_KEYS | by_content),
        context.template.get_pinned_config(),
        context.teacher and context.teacher.branch.frontend.get_weights_identity(),
        config.model and compute_file_digest(locate_model(config.model)),
        {name: [variant.key for variant in dataset.variants] for name, dataset in datasets.items()},
        list(datasets),
        store.digests,
        [
            (u.name, u.emotion, u.angry, u.speaker, u.dialog, u.turn, u.corpus)
            for u in store.utterances
        ],
        [fold.test.tolist() for fold in context.folds],
        [[m.calibration_indices.tolist() for m in models] for models in context.fold_models],
        [(u.split, u.attributes) for u in store.utterances],
    )
    path = Path(config.output_dir).expanduser()
    path = path / "jobs" / fingerprint[:12] if job.is_in_sweep else path
    code = compute_digest(compute_code_digest(), list_source_digests(context.template.modules()))
    return RunDirectory(path, job.command, fingerprint, code)


def _print_corpus(job: Job, corpus: Corpus, printed_lines: set[str]) -> None:
    labels = describe_labels(corpus.utterances, corpus.target_name)
    lines = [f"{len(corpus.utterances):,} utterances of {corpus.name}; {labels}"]
    if job.command == "train" and (count := sum(u.split == "test" for u in corpus.utterances)):
        lines.append(f"Leaving out the {count:,} rows whose split is test")
    for line in lines:
        if line not in printed_lines:
            printed_lines.add(line)
            job.print_status(line)
