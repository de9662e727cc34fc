"""Hydra's task functions: a single run, and one job of a sweep."""

import json
import signal
import sys
import traceback
from functools import lru_cache, partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from anger.cli import composition
from anger.cli.startup import pause_garbage_collection
from anger.cli.terminal import print_metrics, print_status, report_errors
from anger.errors import AngerError
from anger.experiments.config import Command
from anger.experiments.stored_scores import get_metric

if TYPE_CHECKING:
    from anger.experiments.experiment import Job, SharedState
    from anger.experiments.sweep import Sweep

_KEYS_NOT_IN_RESULTS = ("output_dir", "overwrite")
_FAILED_OBJECTIVE = 1.0  # the highest error rate; NaN would abort Optuna's sweeper


def run_single_job(command: Command, composed: DictConfig) -> float | None:
    """Run one experiment and print its results. Returns the objective of an evaluation."""
    with report_errors(), composition.report_config_errors():  # or Hydra would add its own lines
        job = _create_job(command, composed, checked_keys=None)
        from anger.experiments.experiment import SharedState, run_experiment

        result = run_experiment(job, SharedState())
    if result is None:
        return None
    if command == "train":
        print_status(f"Saved {result.directory.result_path}")
        return None
    metrics = json.loads(result.directory.result_path.read_bytes())
    print_metrics(metrics)
    print_status(f"Saved report.html, scores.csv and metrics.json in {result.directory.path}")
    return _compute_objective(metrics)


def run_sweep_job(
    command: Command, sweep: "Sweep", swept_keys: list[str], composed: DictConfig
) -> float | None:
    """Run and record one job of `sweep`. Returns the objective, for sweepers that optimise."""
    number = HydraConfig.get().job.num
    overrides = {k: v for k, v in _get_overrides().items() if k not in _KEYS_NOT_IN_RESULTS}
    label = " ".join([f"#{number}", *(f"{key}={overrides.get(key)}" for key in swept_keys)])
    try:
        with composition.report_config_errors():
            job = _create_job(command, composed, swept_keys)._replace(is_in_sweep=True)
            if Path(job.config.output_dir).expanduser() != sweep.directory:
                raise AngerError("output_dir must be the same for all jobs of a sweep")
            from anger.experiments.experiment import run_experiment

            result = run_experiment(job, _get_shared_state(sweep.id))
    except Exception as error:  # a failed job must not stop the others
        if isinstance(error, CalledProcessError) and error.cmd[0] == "scontrol":
            # submitit's requeue fails if SLURM is already requeueing the preempted job. Returning
            # would make the launcher take this attempt for the job's result.
            sys.exit(128 + signal.SIGUSR2)
        if not isinstance(error, AngerError | OSError):
            traceback.print_exc()
        print_status(f"{label}: error: {error}")
        sweep.add_record(number, {"overrides": overrides, "error": str(error)})
        return _FAILED_OBJECTIVE
    assert result is not None  # a sweep job has one rank
    metrics = json.loads(result.directory.result_path.read_bytes()) if command == "evaluate" else {}
    filters = [branch.ar for branch in job.config.detector.branches.values() if branch.ar]
    record = {
        "overrides": overrides,
        "directory": result.directory.path.relative_to(sweep.directory).as_posix(),
        "ar": filters and not job.config.model and (filters[0].r, filters[0].s),
        "metrics": metrics,
    }
    sweep.add_record(number, record)
    outcome = _format_result(metrics) if metrics else "saved"
    if overlap := metrics.get("training_overlap"):
        outcome += f", optimistic: the model was trained on these {overlap}"
    print_status(f"{label}: {outcome}{' (finished earlier)' * result.is_reused}")
    return _compute_objective(metrics) if metrics else None


def _compute_objective(metrics: dict[str, Any]) -> float:
    """Return what a sweeper minimises: the mean EER, or 1 minus the mean UAR."""
    metric = get_metric(metrics)
    return metric.convert_to_error(metrics[f"mean_{metric.key}"])


def _format_result(metrics: dict[str, Any]) -> str:
    metric = get_metric(metrics)
    return f"{metric.label} {metrics[f'mean_{metric.key}']:.1%}"


def _get_overrides() -> dict[str, Any]:
    overrides = composition.parse_overrides(HydraConfig.get().overrides.task)
    return {override.key_or_group: override.value() for override in overrides}


def _create_job(command: Command, composed: DictConfig, checked_keys: list[str] | None) -> "Job":
    """Validate the config, and refuse any of `checked_keys` (default: all) with no effect."""
    config, values = composition.parse_config(composed)
    if checked_keys is None:
        checked_keys = [*_get_overrides(), *composition.list_preset_keys(composed)]
    for message in composition.find_ineffective_keys(
        command, composed, config, checked_keys
    ).values():
        raise AngerError(message)
    choices = HydraConfig.get().runtime.choices
    groups = {group: name for group, name in choices.items() if not group.startswith("hydra/")}
    with pause_garbage_collection():
        from anger.experiments.experiment import Job  # after validation: it imports torch

    instantiate = partial(composition.instantiate_components, composed)
    return Job(command, config, values | {"groups": groups}, instantiate, print_status)


@lru_cache(maxsize=1)
def _get_shared_state(sweep_id: str) -> "SharedState":
    from anger.experiments.experiment import SharedState

    return SharedState()
