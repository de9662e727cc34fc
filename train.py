"""The same as `anger train`; see `python train.py --help`."""

from anger.cli.main import main

if __name__ == "__main__":
    main("train")
