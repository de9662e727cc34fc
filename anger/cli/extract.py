"""`anger extract`: export a corpus's features."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from anger.cli import composition
from anger.cli.launch import launch_command
from anger.cli.startup import pause_garbage_collection
from anger.cli.terminal import print_status, report_errors
from anger.errors import AngerError

# The keys that select the audio, the front ends, the device and the output.
_EFFECTIVE_KEYS = {
    *("data", "corpora_dir", "task", "channel", "seed", "experiment", "detector", "frontend"),
    *("model", "plugins", "trainer", "output_dir", "overwrite"),
}


def main(argv: list[str]) -> None:
    """Run the command with Hydra's overrides and options in `argv`."""
    launch_command("extract", argv, run_job=_run_export)


def _run_export(composed: DictConfig) -> None:
    with report_errors(), composition.report_config_errors():  # or Hydra would add its own lines
        config, _ = composition.parse_config(composed)
        overrides = composition.parse_overrides(HydraConfig.get().overrides.task)
        keys = [override.key_or_group for override in overrides]
        messages = composition.find_ineffective_keys("extract", composed, config, keys)
        for key in keys:
            if key.split(".")[0] not in _EFFECTIVE_KEYS:
                raise AngerError(f"{key} has no effect: extract only runs the front ends")
            if key in messages:
                raise AngerError(messages[key])
        if config.trainer.is_distributed:
            raise AngerError("extract uses one device; give trainer=cpu or trainer=gpu")
        with pause_garbage_collection():
            from anger.experiments.export import OUTPUT_NAMES, export_features

        count = export_features(config)
    print_status(f"{count:,} utterances: saved {', '.join(OUTPUT_NAMES)} in {config.output_dir}")
