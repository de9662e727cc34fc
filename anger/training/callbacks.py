"""Lightning callbacks: one progress bar per run, and checkpoints on a timer and on signals."""

import signal
import sys
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from tqdm import tqdm

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class ScheduleProgressBar(ProgressBar):
    """Shows the progress of the whole schedule. Lightning's bar would restart in each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar = tqdm(disable=True)

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar = tqdm(
            total=1,
            disable=None if self._is_enabled else True,  # None shows it on terminals only
            leave=False,
            miniters=0,
            bar_format="{percentage:3.0f}%|{bar:30}| {elapsed} {desc}",
        )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(pl_module.schedule.describe_position(), refresh=False)
            self._bar.update(pl_module.schedule.progress - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bar.close()


class ResumeCheckpoint(Checkpoint):
    """Saves after an epoch, at most every `interval_seconds`, and when the run is stopped.

    `ModelCheckpoint` does not apply, because most stages take no optimizer step.

    A signal is deferred to the start of the next step, where all ranks agree on it and the state
    is consistent. After saving, the handler that was installed before the run gets the signal, so
    submitit can ignore SIGTERM and requeue on SIGUSR2. By default the process exits with 128 plus
    the signal number.
    """

    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = path, interval_seconds
        self.pending_signals: list[int] = []
        self._last_save_time = time.monotonic()
        self._previous_handlers: dict[int, Any] = {}
        self._interruptible_trainer: Trainer | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        numbers = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
        handlers = {number: signal.getsignal(number) for number in numbers}
        self._previous_handlers = {n: h for n, h in handlers.items() if h != signal.SIG_IGN}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # This replaces Lightning's SIGTERM handler. Lightning restores the previous ones.
        for number in self._previous_handlers:
            signal.signal(number, self._record_signal)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._handle_pending_signals(trainer)
        if trainer.world_size == 1 and pl_module.schedule.stage.has_long_steps:
            self._interruptible_trainer = trainer

    def on_train_batch_end(self, *_: Any) -> None:
        self._interruptible_trainer = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        is_due = time.monotonic() - self._last_save_time >= self.interval_seconds
        if not pl_module.schedule.is_finished and trainer.strategy.broadcast(is_due):
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not pl_module.schedule.is_finished:  # stopped by max_time or max_epochs
            self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._last_save_time = time.monotonic()

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self.pending_signals.append(number)
        if trainer := self._interruptible_trainer:
            self._interruptible_trainer = None
            self._handle_pending_signals(trainer)
            self._interruptible_trainer = trainer

    def _handle_pending_signals(self, trainer: Trainer) -> None:
        module: Any = trainer.lightning_module
        while number := self._agree_on_signal(trainer):
            self._save_checkpoint(trainer)
            name = signal.Signals(number).name
            module.print_status(f"Received {name}: saved the checkpoint {self.path}")
            if not trainer.is_global_zero:
                sys.exit(0)  # Lightning would kill rank 0 if another rank failed first
            handler = self._previous_handlers.get(number)
            # Lightning turns the KeyboardInterrupt of the default handler into status 1.
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)
                if trainer.world_size == 1:
                    continue
            sys.exit(128 + number)

    def _agree_on_signal(self, trainer: Trainer) -> int:
        """Return the number of a signal that any rank has received, or 0."""
        number = self.pending_signals.pop(0) if self.pending_signals else 0
        if trainer.world_size == 1:
            return number
        tensor = torch.tensor(number, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(tensor, reduce_op="max"))
