"""`anger evaluate`: cross-validate an experiment, or test a trained model."""

from anger.cli.launch import launch_command


def main(argv: list[str]) -> None:
    """Run the command with Hydra's overrides and options in `argv`."""
    launch_command("evaluate", argv)
