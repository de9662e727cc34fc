"""The same as `anger evaluate`; see `python evaluate.py --help`."""

from anger.cli.main import main

if __name__ == "__main__":
    main("evaluate")
