"""The schema of an experiment. `conf/config.yaml` documents each key and holds its default."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from anger.errors import AngerError
from anger.schema import Schema
from anger.training.config import TrainerConfig, TrainingConfig

type Command = Literal["train", "evaluate", "extract"]

# These keys change where and how fast a run goes, but not its results.
RUNTIME_KEYS = {
    *("output_dir", "overwrite", "trainer", "logger", "callbacks"),
    *("checkpoint_seconds", "batch_frames", "memory_gb", "kernel"),
}


def _convert_number_to_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


_Text = Annotated[str, BeforeValidator(_convert_number_to_text)]  # a path or name such as 2026
_Texts = Annotated[list[_Text], BeforeValidator(_wrap_in_list)]
_ABSENT: Any = None  # leaves the constructor's default; an explicit null is still invalid
_Weight = Annotated[float, Field(ge=1e-6, le=1e6)]


class _DataConfig(Schema):
    positive: Annotated[list[Any], BeforeValidator(_wrap_in_list)] | None = None
    label_column: _Text | None = None


class DemoConfig(_DataConfig):
    """The synthetic corpus."""

    kind: Literal["demo"]
    seed: int = Field(ge=0)
    speakers: int = Field(ge=1, le=1000)
    utterances: int = Field(ge=1, le=1000)


class NamedCorpusConfig(_DataConfig):
    """A published corpus in the directory `root`."""

    kind: Literal["emodb", "cremad", "ravdess"]
    root: _Text | None


class ManifestConfig(_DataConfig):
    """One or more CSV manifests."""

    kind: Literal["manifest"]
    path: _Texts


class ConditionConfig(Schema):
    """One channel condition. Keys that are absent take the channel's values."""

    noise: _Text | None = None
    snr: float | None = None
    codec: str | None = None
    snr_definition: str | None = None


class ChannelConfig(Schema):
    """The channel conditions, and which of them are used for training and testing."""

    codec: str | None
    noise_dir: _Text | None
    snr_definition: str
    train: _Text
    test: _Texts | None
    conditions: dict[_Text, ConditionConfig | None]


class AugmentConfig(Schema, extra="allow"):
    """The number of augmented copies. Further keys are arguments of `Augmenter`."""

    copies: int = Field(ge=0, le=100)


class ARConfig(Schema):
    """Arguments of `ARFilter`."""

    r: int = _ABSENT
    s: int = _ABSENT
    learnable: bool = _ABSENT


class BranchConfig(Schema):
    """Arguments of `Branch`. The front end and the back end validate their own."""

    frontend: dict[str, Any]
    backend: dict[str, Any]
    ar: ARConfig | None = None
    weight: float = _ABSENT


class DetectorConfig(Schema):
    """Arguments of `Detector`. Without `sample_rate`, the data and the channel decide it."""

    sample_rate: Literal[8000, 16000] | None
    lowest_sample_rate: Literal[8000, 16000] | None
    fusion: Literal["sum", "learned"]
    speech_only: bool
    vad: dict[str, Any]
    branches: dict[_Text, BranchConfig]


class TeacherConfig(Schema):
    """The branch that `distilled` back ends imitate. It shares the detector's other settings.

    `student_copy` holds the arguments of an `Augmenter` for one more copy of the training speech.
    The teacher does not process that copy: its targets are the teacher's outputs for the original.
    """

    sample_rate: Literal[8000, 16000]
    frontend: dict[str, Any]
    backend: dict[str, Any]
    student_copy: dict[str, Any] | None = None


class ExperimentConfig(TrainingConfig):
    """Everything that defines a run."""

    name: _Text
    task: Literal["binary", "multiclass"]
    data: DemoConfig | NamedCorpusConfig | ManifestConfig = Field(discriminator="kind")
    channel: ChannelConfig
    augment: AugmentConfig
    detector: DetectorConfig
    teacher: TeacherConfig | None
    plugins: _Texts
    model: _Text | None
    folds: Annotated[int, Field(ge=2)] | Literal["speaker", "corpus", "holdout", "given"]
    fold_seed: Annotated[int, Field(ge=0, lt=2**32)] | None
    train_corpus: _Text | None
    corpus_weights: list[_Weight] | None
    copy_weight: _Weight
    speaker_adaptation: bool
    shuffle_labels: bool
    output_dir: _Text
    overwrite: bool

    @classmethod
    def parse_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate resolved values, raising an `AngerError` that names the first invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise AngerError(_describe_error(error, values)) from error

    def find_unused_keys(self, command: Command) -> dict[str, str]:
        """Return the keys that cannot affect `command` under this config, with the reason."""
        branches = self.detector.branches.values()
        conditions = [condition for condition in self.channel.conditions.values() if condition]
        is_learnable = any(branch.ar and branch.ar.learnable for branch in branches)
        has_gmm = any(branch.backend.get("kind") == "gmm" for branch in branches)
        built_in_kinds = ("gmm", "lda", "logistic", "distilled")
        has_network = any(branch.backend.get("kind") not in built_in_kinds for branch in branches)
        rules = [
            (
                self.model is not None,
                "model= trains nothing",
                "experiment name detector ar gmm frontend backend gradient augment channel.train "
                "calibration_folds false_alarms corpus_weights copy_weight train_corpus teacher",
            ),
            (True, "the run sets it; give output_dir", "log_dir"),
            (command == "train", "train tests nothing", "channel.test train_corpus"),
            (command == "train" and self.folds != "given", "train tests nothing", "folds"),
            (
                command == "train" or self.folds in ("speaker", "corpus", "given"),
                "these folds are not random",
                "fold_seed",
            ),
            (not has_gmm, "no branch has a gmm back end", "gradient.gmms"),
            (not (has_gmm or has_network), "no back end trains by gradient", "gradient"),
            (
                not (has_network or is_learnable or self.gradient.gmms),
                "neither ar.learnable nor gradient.gmms is true",
                " ".join(f"gradient.{k}" for k in self.gradient.model_dump(exclude={"gmms"})),
            ),
            (
                not self.gradient.validation_interval,
                "gradient.validation_interval is 0",
                "gradient.early_stopping_steps",
            ),
            (
                not self.augment.copies,
                "there are no augmented copies",
                " ".join(f"augment.{k}" for k in self.augment.model_extra or ()),
            ),
            (
                not (self.augment.copies or (self.teacher and self.teacher.student_copy)),
                "there are no augmented copies",
                "copy_weight",
            ),
            (
                not any(condition.noise for condition in conditions),
                "no condition adds noise",
                "channel.noise_dir channel.snr_definition",
            ),
        ]
        return {key: reason for holds, reason, keys in rules[::-1] if holds for key in keys.split()}


def _describe_error(error: ValidationError, values: Any) -> str:
    def get_key(location: tuple[int | str, ...]) -> str:
        """Drop the parts of `location` that name a union member rather than a key."""
        node, parts = values, []
        for part in location:
            if isinstance(node, dict) and part in node:
                node = node[part]
                parts.append(str(part))
        return ".".join(parts)

    first, *others = error.errors()
    key = get_key(first["loc"])
    if first["type"] == "missing":
        return f"missing key {'.'.join(filter(None, [key, str(first['loc'][-1])]))}"
    if first["type"] == "extra_forbidden":
        if key.startswith("trainer."):
            options = ", ".join(TrainerConfig.model_fields)
            return f"unsupported option {key}={first['input']}; supported options: {options}"
        return f"unknown key {key}; --help lists the keys"
    messages = [e["msg"] for e in (first, *others) if get_key(e["loc"]) == key]
    expected = " or ".join(dict.fromkeys(m.removeprefix("Input should be ") for m in messages))
    return f"{key} must be {expected}, not {first['input']!r}"
