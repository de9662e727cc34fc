"""Write the training and test manifests of the shipped models, for use as `corpora_dir`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from anger.audio.decode import read_audio
from anger.audio.speech import VADConfig, locate_speech
from anger.files import write_bytes, write_text
from anger.text import format_csv
from recipes.study import format_path_override, read_csv

CORPORA = ("emodb", "cremad", "banglaser", "resd", "speechocean", "harper", "esc10")
DATA_HELP = "a directory with NAME/manifest.csv for each corpus; see docs/models.md"
_CREMAD_TEST_ACTOR_STRIDE = 8
_ESC10_TEST_PREFIX = "3-"  # fold 3


def write_manifests(data_directory: Path, output_directory: Path) -> None:
    """Write `NAME/train.csv`, `NAME/test.csv` for corpora with a test split, and `sounds/`."""
    for name in CORPORA:
        rows = read_corpus(data_directory, name)
        test_actors = list_test_actors(rows)
        splits: dict[str, list[dict[str, str]]] = {}
        for row in rows:
            is_test = (
                row.pop("split") == "test"
                or (name == "cremad" and row["speaker"] in test_actors)
                or (name == "esc10" and Path(row["path"]).name.startswith(_ESC10_TEST_PREFIX))
            )
            splits.setdefault("test" if is_test else "train", []).append(row)
        if name == "cremad":  # 12 sentences repeat, so half of the other emotions suffice
            rows = splits["train"]
            others = [row for row in rows if row["emotion"] != "anger"]
            omitted = {row["path"] for row in others[1::2]}
            splits["train"] = [row for row in rows if row["path"] not in omitted]
        if name == "harper":
            splits["train"] = list(find_call_windows(splits["train"]))
        for split, split_rows in splits.items():
            write_rows(output_directory / name / f"{split}.csv", split_rows)
        if name == "esc10":
            for path in (Path(row["path"]) for row in splits["train"]):
                write_bytes(output_directory / "sounds" / path.name, path.read_bytes())


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    """Write `rows`, which have the same keys, as a CSV file."""
    write_text(path, format_csv([list(rows[0]), *(row.values() for row in rows)]))


def find_call_windows(rows: list[dict[str, str]]) -> Iterator[dict[str, str]]:
    """Yield a row for each window that detection scores in the calls' sides among `rows`.

    The published turn times omit short noises and interjections, and many are two seconds late.
    """
    for (path, channel), row in {(row["path"], row["channel"]): row for row in rows}.items():
        channels, rate = read_audio(path)
        for start, end in locate_speech(channels[int(channel) - 1], rate, VADConfig()):
            yield row | {"start": f"{start / rate:.3f}", "end": f"{end / rate:.3f}"}


def list_test_actors(rows: list[dict[str, str]]) -> list[str]:
    """Return the speakers among all of CREMA-D's manifest `rows` that nothing is trained on."""
    return sorted({row["speaker"] for row in rows})[::_CREMAD_TEST_ACTOR_STRIDE]


def read_corpus(data_directory: Path, name: str) -> list[dict[str, str]]:
    """Return a corpus's rows, with absolute paths and speaker ids prefixed by `name`.

    RESD's actors are unknown and recur, so it is one speaker.
    """
    return [
        {
            "path": str((data_directory / name / row["path"]).resolve()),
            "speaker": name if name == "resd" else f"{name}-{row.get('speaker', row['path'])}",
            "emotion": row.get("emotion", "non-speech"),
            **{key: row.get(key, "") for key in ("sex", "start", "end", "channel", "split")},
        }
        for row in read_csv(data_directory / name / "manifest.csv")
    ]


def build_shipped_overrides(model: str, corpora_directory: Path) -> list[str]:
    """Return the overrides that select the training config of the shipped `model`."""
    return [f"experiment=shipped_{model}", format_path_override("corpora_dir", corpora_directory)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.corpora", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA_HELP)
    parser.add_argument("output", type=Path, metavar="DIR", help="the output directory")
    arguments = parser.parse_args()
    write_manifests(arguments.data, arguments.output)


if __name__ == "__main__":
    main()
