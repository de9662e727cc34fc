"""Composition and validation of the config of `anger train` and `anger evaluate`."""

import inspect
import sys
from dataclasses import asdict
from pkgutil import resolve_name

import pytest
import yaml
from hydra import compose

from anger.cli.composition import CONFIG_DIRECTORY, open_hydra, parse_config
from anger.models.detector import Detector
from anger.models.registry import BACK_ENDS, FRONT_ENDS
from anger.models.serialization import load_model
from anger.simulation.augment import Augmenter
from recipes.corpora import CORPORA
from tests.helpers import read_csv, read_metrics, run_cli_in_process, run_fast

SMALL_CORPUS = ["data.speakers=4", "data.utterances=12"]
PRESET = "# @package _global_\ndefaults: [pohjalainen2013, _self_]\nname: mine\nar: {r: 2}\n"


def compose_config(*overrides):
    with open_hydra("train"):
        return parse_config(compose("config", [*overrides, "output_dir=unused"]))


def write_config(directory, name, content):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ["--config-dir", directory]


def get_error(command, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        run_cli_in_process(command, *arguments)
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("gmm.compnents=3", "gmm.compnents"),
        ("experiment=nope", "nope"),
        ("gmm.components=0", "gmm.components"),
        ("gmm.schedule=fast", "gmm.schedule"),
        ("ar.r=-1", "ar.r"),
        ("ar.r=x", "ar.r"),
        ("ar.r=null", "ar.r"),
        ("ar.r=1,2", "-m"),
        ("seed=x", "seed"),
        ("seed=true", "seed"),
        ("folds=1", "folds"),
        ("+colour=1", "colour"),
        ("+gmm.colour=1", "colour"),
        ("+backend.colour=1", "colour"),
        ("+ar.order=3", "ar.order"),
        ("+data.target=sex", "data.target"),
        ("+frontend.sample_rate=8000", "frontend.sample_rate"),
        ("augment=calls +augment.echo=1", "augment.echo"),
        ("data=emodb data.root=/no/where", "/no/where"),
        ("data=emodb data.root=/a[1]/b", "quotes"),
        ("data=manifest", "data.path"),
        ("data=manifest data.path=/no.csv", "/no.csv"),
        ("data.positive=[sadnes]", "sadnes"),
        ("channel=noise_grid", "channel.noise_dir"),
        ("channel=noise_grid channel.noise_dir=/", "volvo"),
        ("channel=telephone channel.codec=mp3", "mp3"),
        ("model=/no.safetensors", "/no.safetensors"),
        ("corpus_weights=[1,2]", "corpus_weights"),
        ("trainer.colour=1", "trainer.colour"),
        ("trainer.limit_train_batches=1", "trainer.limit_train_batches"),
        ("trainer.min_epochs=50", "trainer.min_epochs"),
        ("trainer.max_steps=1", "trainer.max_steps"),
        ("trainer.strategy=nonsense", "trainer.strategy"),
        ("trainer.precision=16", "trainer.precision"),
        ("trainer.accelerator=mps", "trainer.accelerator"),
        ("+callbacks.mine._target_=no.such.Class", "no.such.Class"),
        ("+callbacks.mine._target_=pathlib.Path", "not a lightning.pytorch Callback"),
        ("+callbacks.mine._target_=lightning.pytorch.callbacks.ModelCheckpoint", "save nothing"),
        ("+callbacks.mine.patience=3", "_target_"),
        ("data.speakers=2", "two speakers"),
        ("frontend=prosody ar.r=4", "ar.r"),
        ("backend=logistic ar.learnable=true", "ar.learnable"),
        ("experiment=shipped_compact", "corpora_dir"),
    ],
)
def test_invalid_setting_gives_one_line_that_names_it(arguments, expected, tmp_path, capsys):
    assert expected in get_error("evaluate", *arguments.split(), f"output_dir={tmp_path}")
    assert "Error executing job" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("evaluate", "experiment=neiberg2008_lda ar.r=4"),
        ("evaluate", "experiment=neiberg2008_gmm frontend=mfcc"),
        ("evaluate", "experiment=compact backend=gmm"),
        ("evaluate", "experiment=compact gradient.gmms=true"),
        ("evaluate", "backend=logistic gmm.components=8"),
        ("evaluate", "backend.components=4 gmm.components=8"),
        ("evaluate", "model=compact gmm.components=8"),
        ("evaluate", "model=compact augment=calls"),
        ("evaluate", "model=compact false_alarms=0.1"),
        ("evaluate", "model=compact detector.speech_only=false"),
        ("evaluate", "gradient.steps=5"),
        ("evaluate", "copy_weight=0.5"),
        ("evaluate", "augment.sounds_dir=/"),
        ("evaluate", "channel=telephone channel.snr_definition=band"),
        ("evaluate", "log_dir=logs"),
        ("train", "folds=3"),
        ("train", "channel.test=[clean]"),
    ],
)
def test_key_without_effect_is_refused(command, arguments, tmp_path):
    key = arguments.split()[-1].partition("=")[0]
    assert f"{key} has no effect" in get_error(
        command, f"output_dir={tmp_path}", *arguments.split()
    )


@pytest.mark.parametrize(("group", "kinds"), [("frontend", FRONT_ENDS), ("backend", BACK_ENDS)])
def test_group_has_every_kind_with_its_constructor_defaults(group, kinds):
    names = [path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml")]
    configs = {name: compose_config(f"{group}={name}")[1][group] for name in names}
    assert {settings["kind"] for settings in configs.values()} == set(kinds)
    for name, settings in configs.items():
        constructor = kinds[kind := settings.pop("kind")]
        if kind == "self_supervised":  # one file per model
            assert name in settings.pop("model")
        else:
            assert kind == name
        settings.pop("fft_size", None)  # the group's value suits both sample rates
        parameters = inspect.signature(resolve_name(constructor)).parameters
        for name, value in settings.items():
            assert parameters[name].default == (tuple(value) if isinstance(value, list) else value)


def test_calls_augmentation_has_the_constructor_defaults():
    arguments = compose_config("augment=calls")[0].augment.model_extra
    assert asdict(Augmenter(**arguments)) == asdict(Augmenter())


@pytest.mark.parametrize(
    ("frontend", "backend"),
    [("mfcc", "lda"), ("prosody", "gmm"), ("prosody", "logistic"), ("summary", "logistic")],
)
def test_front_end_trains_with_back_end(frontend, backend, tmp_path):
    run_fast("train", tmp_path, f"frontend={frontend}", f"backend={backend}", *SMALL_CORPUS)
    (branch,) = load_model(tmp_path / "model.safetensors").config["branches"].values()
    assert (branch["frontend"]["kind"], branch["backend"]["kind"]) == (frontend, backend)


@pytest.mark.parametrize("name", ["accurate", "compact"])
def test_shipped_recipe_has_the_config_of_the_shipped_model(name):
    config, _ = compose_config(f"experiment=shipped_{name}", "corpora_dir=corpora")
    model = load_model(name)
    # A saved model also pins its pretrained weights.
    recipe = Detector(**config.detector.model_dump(exclude_none=True))
    assert recipe.get_pinned_config() == model.config
    assert (config.name, config.channel.train) == (name, model.provenance["channel"])
    assert len(config.corpus_weights) == len(config.data.path) == len(CORPORA)
    assert (config.augment.snr_db, config.augment.sounds_dir) == ([-12, 18], "corpora/sounds")


def test_csv_logger_and_user_callback_run(tmp_path, monkeypatch):
    (tmp_path / "my_callbacks.py").write_text(
        "import pathlib, lightning\n"
        "class EpochCounter(lightning.Callback):\n"
        "    def __init__(self, path): self.path = pathlib.Path(path)\n"
        "    def on_train_end(self, trainer, _): self.path.write_text(str(trainer.current_epoch))\n"
    )
    callback = "counter:\n  _target_: my_callbacks.EpochCounter\n  path: ${log_dir}/epochs.txt\n"
    config_directory = write_config(tmp_path / "mine", "callbacks/counter.yaml", callback)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    overrides = ["frontend=rasta_mfcc", "backend=gmm", "logger=csv", "callbacks=counter", "folds=2"]
    run_fast("evaluate", "out", *overrides, *config_directory)
    # AR fit, initialisation, three EM iterations, calibration and test, for both folds together.
    assert (tmp_path / "out/evaluate/epochs.txt").read_text() == "7"
    rows = read_csv(tmp_path / "out/evaluate/csv/version_0/metrics.csv")
    assert float(rows[0]["log-likelihood/cepstra/anger/fold 1"]) < 100
    assert float(rows[-1]["mean_eer"]) == read_metrics(tmp_path / "out")["mean_eer"]
    assert not list(tmp_path.rglob("events.*"))


@pytest.mark.parametrize(
    "content",
    [PRESET, PRESET.replace("\n", "\r\n"), f"\ufeff{PRESET}", f"\n# Résumé\n{PRESET}"],
    ids=["plain", "crlf", "bom", "comment"],
)
def test_user_preset_is_read_in_every_form(content, tmp_path, capsys):
    config_directory = write_config(tmp_path, "experiment/mine.yaml", content)
    run_cli_in_process("train", *config_directory, "experiment=mine", "--cfg", "job")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["name"], config["ar"]["r"]) == ("mine", 2)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (PRESET + "seeed: 3\n", "seeed"),
        (PRESET + "gmm: {compnents: 3}\n", "gmm.compnents"),
        (PRESET + "name: twice\n", "duplicate key"),
        (PRESET + "gmm:\n\tcomponents: 3\n", "mine.yaml"),
        (PRESET.replace("pohjalainen2013", "compact"), "ar.r has no effect"),
        ("name: mine\n", "missing key detector.branches"),
        (PRESET.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_user_preset_gives_one_line(content, expected, tmp_path):
    config_directory = write_config(tmp_path, "experiment/mine.yaml", content)
    error = get_error("train", *config_directory, "experiment=mine", f"output_dir={tmp_path}")
    assert expected in error


def test_default_output_directory_ignores_runtime_keys(capsys):
    names = []
    for overrides in ([], ["batch_frames=100", "trainer.max_epochs=2"], ["seed=1"]):
        run_cli_in_process("train", *overrides, "--cfg", "job")
        names.append(yaml.safe_load(capsys.readouterr().out)["output_dir"])
    assert names[0] == names[1] != names[2]


def test_help_lists_groups_and_keys(capsys):
    run_cli_in_process("evaluate", "--help")
    output = capsys.readouterr().out
    assert "backend: distilled, gmm, lda, logistic" in output
    assert "components: 64" in output
