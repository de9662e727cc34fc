"""The example plug-ins in the commands, from a working directory outside the checkout."""

import json
import shutil

import pytest

import anger
from anger.data.demo import create_demo_corpus
from anger.models.serialization import load_model
from tests.helpers import FAST_OVERRIDES, read_csv, read_metrics, run_cli_in_process
from tests.plugin_fixtures import NETWORK, SMALL_CORPUS, edit_plugin, unload_plugins

FRONT_END = ["plugins=[log_mel]", "frontend=log_mel", "frontend.bands=12", *FAST_OVERRIDES]


def train_model(*overrides):
    run_cli_in_process("train", *SMALL_CORPUS, *overrides, "logger=none", "output_dir=out")
    return "out/model.safetensors"


@pytest.mark.parametrize(
    ("plugin", "overrides"),
    [("log_mel", FRONT_END), ("attention", [*NETWORK, "gradient.steps=30", "gradient.rate=0.03"])],
)
def test_example_trains_a_model_that_detects(plugin, overrides, plugin_directory, capsys):
    model = train_model(*overrides)
    assert b"plugins" not in (plugin_directory / model).read_bytes()
    corpus = create_demo_corpus(seed=1, speakers=1, utterances=12)
    paths = [next(u.path for u in corpus if u.emotion == label) for label in ("anger", "neutral")]

    unload_plugins(plugin_directory)
    with pytest.raises(anger.AngerError, match=f"the plug-in that registers '{plugin}'"):
        anger.load(model)  # although the module is in the working directory
    capsys.readouterr()
    run_cli_in_process("detect", *paths, "--model", model, "--plugin", plugin, "--format", "jsonl")
    angry, neutral = map(json.loads, capsys.readouterr().out.splitlines())
    assert angry["score"] > neutral["score"]


def test_edit_invalidates_cached_features_and_sweep_results(plugin_directory, capsys):
    def run_sweep():
        overrides = [*FRONT_END, *SMALL_CORPUS, "folds=2", "logger=none", "output_dir=out"]
        run_cli_in_process("evaluate", "-m", *overrides)
        (path,) = plugin_directory.glob("out/jobs/*/scores.csv")
        return read_csv(path), "finished earlier" in capsys.readouterr().err

    before, _ = run_sweep()
    unload_plugins(plugin_directory)
    assert run_sweep() == (before, True)
    edit_plugin(plugin_directory / "log_mel.py", "1e-8", "1e-2")
    after, is_reused = run_sweep()
    assert after != before and not is_reused


def test_edited_back_end_discards_its_checkpoint_and_refuses_its_model(plugin_directory, capsys):
    with pytest.raises(SystemExit, match="paused the run at stage gradient_descent"):
        train_model(*NETWORK, "gradient.steps=3", "trainer.max_epochs=2")
    edit_plugin(plugin_directory / "attention.py", "bias=False", "bias=True")
    model = train_model(*NETWORK, "gradient.steps=3")
    assert "The source of a back end has changed" in capsys.readouterr().err
    edit_plugin(plugin_directory / "attention.py", "bias=True", "bias=False")
    with pytest.raises(SystemExit, match="attention has changed since training.*attend.bias"):
        run_cli_in_process("info", model, "--plugin", "attention.py")


def test_network_learns_several_classes(plugin_directory):
    settings = ["gradient.steps=40", "gradient.validation_interval=40", "gradient.rate=0.05"]
    model = train_model(*NETWORK, "task=multiclass", "ar.r=0", *settings)
    overrides = ["plugins=[attention]", f"model={model}", "logger=none", "output_dir=out"]
    run_cli_in_process("evaluate", *SMALL_CORPUS, *overrides)
    metrics = read_metrics(plugin_directory / "out")["conditions"]["clean"]
    assert metrics["unweighted_average_recall"] > 0.5  # of five classes


def test_experiment_file_names_its_plugins_and_has_its_own_group_file(plugin_directory, recwarn):
    for name, text in {
        "experiment/ours": "defaults: [pohjalainen2013, override /frontend: log_mel, "
        "override /backend: attention, _self_]\nplugins: [log_mel, attention]",
        "frontend/log_mel": "kind: log_mel\nbands: 5",
    }.items():
        path = plugin_directory / f"mine/{name}.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(text)
    model = train_model("experiment=ours", "gradient.steps=1", "--config-dir", "mine")
    (branch,) = load_model(model).config["branches"].values()
    assert branch["frontend"] == {"kind": "log_mel", "bands": 5}
    assert branch["backend"] == {"kind": "attention", "units": 64}
    assert not [warning for warning in recwarn if "schema" in str(warning.message)]


@pytest.mark.parametrize("source", ["entry point", "environment"])
def test_plugin_is_found_without_an_argument(source, plugin_directory, monkeypatch):
    if source == "environment":
        monkeypatch.setenv("ANGER_PLUGINS", "attention.py, log_mel")
    else:
        metadata = plugin_directory / "site/mine-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("[anger.plugins]\nmine = log_mel\n")
        shutil.copy("log_mel.py", metadata.parent)
        monkeypatch.syspath_prepend(metadata.parent)
    unload_plugins(plugin_directory)
    model = train_model(*FRONT_END[1:])
    unload_plugins(plugin_directory)
    assert load_model(model).branches[0].frontend.features == 12
