"""`anger cache`: show or clear the feature cache."""

import argparse

from anger.cli.terminal import print_result
from anger.data import cache


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = argparse.ArgumentParser(
        prog="anger cache",
        description="Show the feature cache's directory and size. The environment variables "
        "ANGER_CACHE and ANGER_CACHE_GB set its location and size limit.",
    )
    parser.add_argument("--clear", action="store_true", help="delete all cached features")
    if parser.parse_args(argv).clear:
        cache.evict_entries(-1)
    used_gb = sum(size for _, size, _ in cache.list_entries()) / 2**30
    limit_gb = cache.get_size_limit() / 2**30
    print_result(f"{cache.get_features_directory()}: {used_gb:.2f} GB of {limit_gb:g} GB")
