"""Construction of Lightning's `Trainer`, and the call that runs a schedule."""

import logging
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from anger.errors import AngerError
from anger.training.callbacks import ResumeCheckpoint, ScheduleProgressBar
from anger.training.checkpoint import AtomicCheckpointIO
from anger.training.config import TrainingConfig
from anger.training.context import RunContext
from anger.training.datamodule import FeatureDataModule
from anger.training.module import StagedTrainingModule
from anger.training.schedule import TrainingSchedule

_IGNORED_WARNINGS = (
    # Lightning's own call of a deprecated torch class.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    # Advice that does not apply to this use of Lightning.
    r".*configure_optimizers` returned `None`",
    r".*does not have many workers",
    r"Found \d+ module\(s\) in eval mode",
    r"GPU available but not used",
    r"The `srun` command is available",
)


class StatisticsDDPStrategy(DDPStrategy):
    """DDP's process group without its wrapper, which would overwrite each rank's buffers."""

    def configure_ddp(self) -> None:
        pass


class ScheduleRunner:
    """Runs the folds of one experiment with Lightning.

    Args:
        config: The training settings.
        checkpoint_path: The run resumes from this file if it exists, and saves to it.
        loggers: Lightning loggers.
        callbacks: Additional Lightning callbacks.
    """

    def __init__(
        self,
        config: TrainingConfig,
        checkpoint_path: Path,
        loggers: Sequence[Logger],
        callbacks: Sequence[Callback],
    ) -> None:
        _check_components(loggers, callbacks)
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        tqdm.set_lock(threading.RLock())  # the default starts a process that signals would kill
        self._checkpoint = ResumeCheckpoint(checkpoint_path, config.checkpoint_seconds)
        callbacks = [*callbacks, self._checkpoint]
        has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if config.trainer.enable_progress_bar and not has_progress_bar:
            callbacks.append(ScheduleProgressBar())
        options = config.trainer.model_dump(exclude_none=True)
        if options["accelerator"] in ("auto", "gpu"):  # never Apple's GPUs, which lack float64
            is_cuda = options["accelerator"] == "gpu" or torch.cuda.is_available()
            options["accelerator"] = "cuda" if is_cuda else "cpu"
        plugins: list[Any] = [AtomicCheckpointIO()]
        if not config.trainer.is_distributed:
            plugins.append(LightningEnvironment())  # a job of a SLURM array is not a rank
        elif SLURMEnvironment.detect():
            plugins.append(SLURMEnvironment(auto_requeue=False))
        options["strategy"] = StatisticsDDPStrategy() if config.trainer.is_distributed else "auto"
        try:
            with _ignore_inapplicable_warnings():
                self.trainer = Trainer(
                    **options,
                    logger=list(loggers) or False,
                    callbacks=callbacks,
                    plugins=plugins,
                    # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt in here.
                    default_root_dir=checkpoint_path.with_suffix(""),
                    enable_model_summary=False,
                    log_every_n_steps=1,
                    reload_dataloaders_every_n_epochs=1,
                    use_distributed_sampler=False,
                )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise AngerError(f"trainer: {' '.join(str(error).split())}") from error

    @property
    def is_main_rank(self) -> bool:
        """Whether this process writes the outputs."""
        return self.trainer.is_global_zero

    @property
    def tensorboard_writers(self) -> list[Any]:
        """The `SummaryWriter` of each TensorBoard logger."""
        loggers = self.trainer.loggers
        return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]

    def run_schedule(self, context: RunContext, print_status: Callable[[str], None]) -> None:
        """Train and score the folds of `context`, which then holds the models and the scores."""
        schedule, path = TrainingSchedule(context), self._checkpoint.path
        try:
            with _ignore_inapplicable_warnings():
                self.trainer.fit(
                    StagedTrainingModule(schedule, rank_zero_only(print_status)),
                    datamodule=FeatureDataModule(schedule),
                    ckpt_path=path if path.exists() else None,
                    weights_only=True,
                )
        except SIGTERMException:  # before the first step; its own exit status is 0
            sys.exit(128 + signal.SIGTERM)
        if not schedule.is_finished:
            if not self.is_main_rank:
                sys.exit(0)
            raise AngerError(
                f"the trainer's limit paused the run at {schedule.describe_position()}; "
                "run the same command again to resume"
            )

    def log_results(self, hyperparameters: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        """Log the final metrics and close the loggers."""
        for logger in self.trainer.loggers:
            # TensorBoard would take the columns of all jobs of a sweep from the first one.
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(dict(hyperparameters))
            logger.log_metrics(dict(metrics), 0)
            logger.finalize("success")

    def raise_pending_signals(self) -> None:
        """Deliver the signals that arrived during the last step."""
        for number in self._checkpoint.pending_signals:
            signal.raise_signal(number)


def _check_components(loggers: Sequence[Logger], callbacks: Sequence[Callback]) -> None:
    for key, components, base in (("logger", loggers, Logger), ("callbacks", callbacks, Callback)):
        for component in components:
            name = type(component).__name__
            if not isinstance(component, base):
                raise AngerError(f"{key}: {name} is not a lightning.pytorch {base.__name__}")
            if isinstance(component, ModelCheckpoint):
                raise AngerError(f"{key}: {name} would save nothing; use checkpoint_seconds")


@contextmanager
def _ignore_inapplicable_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(_IGNORED_WARNINGS))
        yield
