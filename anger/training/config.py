"""The schemas of the training settings. Importing them does not import Lightning or torch."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from anger.schema import Schema


class OptimizerSettings(NamedTuple):
    """The keys of `GradientConfig` whose defaults depend on the back end."""

    steps: int
    rate: float
    weight_decay: float
    temperature: float
    frame_stride: int


_GMM_DEFAULTS = OptimizerSettings(
    steps=120, rate=0.04, weight_decay=0.1, temperature=0.1, frame_stride=4
)
_NETWORK_DEFAULTS = OptimizerSettings(
    steps=1000, rate=1e-3, weight_decay=0.01, temperature=1, frame_stride=1
)


class GradientConfig(Schema):
    """Gradient training of AR taps, GMMs and networks; see `conf/gradient/default.yaml`."""

    gmms: bool
    steps: Annotated[int, Field(ge=1, le=10**6)] | None
    utterances: int = Field(ge=1, le=10**5)
    rate: Annotated[float, Field(ge=0, le=1)] | None
    weight_decay: Annotated[float, Field(ge=0, le=100)] | None
    temperature: Annotated[float, Field(ge=1e-3, le=1e3)] | None
    frame_stride: Annotated[int, Field(ge=1, le=64)] | None
    validation_interval: int = Field(ge=0)
    early_stopping_steps: int = Field(ge=1)

    def get_optimizer_settings(self, has_gmms: bool) -> OptimizerSettings:
        """Return the given values, and the defaults for GMMs or for a network in place of None."""
        given = self.model_dump(include=set(OptimizerSettings._fields), exclude_none=True)
        if has_gmms and not self.gmms:
            given.setdefault("temperature", 1)  # taps alone cannot make up for a smaller scale
        return (_GMM_DEFAULTS if has_gmms else _NETWORK_DEFAULTS)._replace(**given)


class TrainerConfig(Schema):
    """The arguments of Lightning's `Trainer` that apply. None leaves Lightning's default.

    The others would drop batches from the statistics, round them, or have no effect.
    """

    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: (
        Annotated[int, Field(ge=-1)] | Annotated[str, Field(pattern=r"^(auto|[\d,]+)$")] | list[int]
    )
    num_nodes: int = Field(ge=1)
    strategy: Literal["auto", "ddp"]
    max_epochs: Annotated[int, Field(ge=1)] | Literal[-1] = -1
    max_time: str | dict[str, float] | None = None
    precision: Literal[32, "32", "32-true"] | None = None
    enable_progress_bar: bool = True
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    detect_anomaly: bool | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None

    @property
    def is_distributed(self) -> bool:
        """Whether the run may have more than one rank."""
        has_one_device = self.devices == 1 or (
            isinstance(self.devices, list) and len(self.devices) == 1
        )
        return self.strategy != "auto" or self.num_nodes != 1 or not has_one_device


class TrainingConfig(Schema):
    """The settings that the stages and the trainer read; see `conf/config.yaml`."""

    gradient: GradientConfig
    calibration_folds: Annotated[int, Field(ge=2, le=100)] | Literal["corpus"]
    false_alarms: Annotated[float, Field(ge=0, le=1)] | None
    seed: int = Field(ge=0, lt=2**32)
    trainer: TrainerConfig
    checkpoint_seconds: float = Field(ge=0)
    batch_frames: int = Field(ge=1, le=2**30)
    memory_gb: Annotated[float, Field(ge=0, le=1e6)] | None
    kernel: Literal["auto", "torch", "triton", "triton_float16"]
