"""`anger train`: train a detector and save it."""

from anger.cli.launch import launch_command


def main(argv: list[str]) -> None:
    """Run the command with Hydra's overrides and options in `argv`."""
    launch_command("train", argv)
