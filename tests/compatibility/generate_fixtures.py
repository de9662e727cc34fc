"""Write the stored models, checkpoints and scores that the compatibility tests read.

Run it with the interpreter of the release to pin. It uses documented commands only:

    RELEASE/.venv/bin/python tests/compatibility/generate_fixtures.py RELEASE OUTPUT_DIRECTORY
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CORPUS = ["data.speakers=4", "data.utterances=12"]
SMALL_GMM = ["gmm.components=4", "gmm.iterations=4"]
MODELS = {
    "gmm": SMALL_GMM,
    "gmm_mfcc_telephone": [*SMALL_GMM, "frontend=mfcc", "channel=telephone"],
    "gmm_learnable": [*SMALL_GMM, "ar.learnable=true", "gradient.steps=4"],
    "gmm_map": [*SMALL_GMM, "experiment=neiberg2008_gmm", "detector.fusion=learned"],
    "lda": ["experiment=neiberg2008_lda"],
    "lda_adapted": ["experiment=neiberg2008_lda", "speaker_adaptation=true"],
    "logistic": ["experiment=compact", "augment.copies=1"],
}
# The command, its overrides, and the number of epochs after which it is paused.
CHECKPOINTS = {
    "train_in_em": ("train", MODELS["gmm"], 5),
    "train_in_gradient_descent": ("train", MODELS["gmm_learnable"], 9),
    "train_in_second_branch": ("train", MODELS["gmm_map"], 10),
    "evaluate_in_second_fold": ("evaluate", [*SMALL_GMM, "folds=3"], 13),
}


def run_anger(*arguments, check=True):
    command = [sys.executable, "-W", "ignore", "-m", "anger", *map(str, arguments)]
    return subprocess.run(command, check=check, stdout=subprocess.PIPE, text=True).stdout


def compute_scores(output_directory, *overrides):
    run_anger("evaluate", *CORPUS, *overrides, f"output_dir={output_directory}")
    with (output_directory / "scores.csv").open() as file:
        return [round(float(row["score"]), 5) for row in csv.DictReader(file)]


def detect_turns(calls_directory, model):
    output = run_anger("detect", calls_directory, "--model", model, "--format", "jsonl")
    results = [json.loads(line) for line in output.splitlines()]
    return {
        Path(result["path"]).name: [
            [turn[key] for key in ("channel", "start", "end", "score")] for turn in result["turns"]
        ]
        for result in results
    }


def write_fixtures(release, output_directory, temporary):
    expected = {"corpus": CORPUS, "models": {}, "checkpoints": {}, "shipped": {}}
    for name, overrides in MODELS.items():
        run_anger("train", *CORPUS, *overrides, f"output_dir={temporary / name}")
        model = shutil.copy(
            temporary / name / "model.safetensors", output_directory / f"{name}.safetensors"
        )
        scores = compute_scores(temporary / f"{name}-scores", f"model={model}")
        expected["models"][name] = {"overrides": overrides, "scores": scores}
    for name, (command, overrides, epochs) in CHECKPOINTS.items():
        paused = temporary / name
        limit = [f"trainer.max_epochs={epochs}", f"output_dir={paused}"]
        run_anger(command, *CORPUS, *overrides, *limit, check=False)
        (checkpoint,) = paused.rglob("*.ckpt")
        (output_directory / name).mkdir(exist_ok=True)
        shutil.copy(checkpoint, output_directory / name)
        if command == "train":
            scores = next(m for m in expected["models"].values() if m["overrides"] == overrides)
            scores = scores["scores"]
        else:
            scores = compute_scores(temporary / f"{name}-scores", *overrides)
        expected["checkpoints"][name] = {
            "command": command,
            "overrides": overrides,
            "scores": scores,
        }
    calls = temporary / "calls"
    subprocess.run([sys.executable, release / "examples/demo_calls.py", calls], check=True)
    for name in ("accurate", "compact"):
        expected["shipped"][name] = {
            channel: compute_scores(
                temporary / name / channel, f"model={name}", f"channel={channel}"
            )
            for channel in ("clean", "telephone")
        } | {"turns": detect_turns(calls, name)}
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_fixtures(*(Path(argument).resolve() for argument in sys.argv[1:]), Path(directory))
