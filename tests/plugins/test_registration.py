"""Registering and importing plug-ins, and the checks of their outputs."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import anger
from anger.models.detector import Detector
from anger.models.serialization import load_model, save_model
from anger.plugins import import_plugins, list_source_digests
from tests.plugin_fixtures import edit_plugin

pytestmark = pytest.mark.usefixtures("plugin_directory")
WAVEFORMS = torch.randn(2, 800, generator=torch.Generator().manual_seed(0))


def build_detector(compute_frames=lambda x: x.view(-1, 4), score=lambda x: x.sum(), **backend):
    @anger.register_frontend("mine")
    class Frames(anger.FrontEnd):
        def __init__(self, sample_rate):
            super().__init__()
            self.features = 4
            self.projection = nn.Linear(4, 4)

        def compute_frames(self, waveform):
            return compute_frames(waveform)

    @anger.register_backend("mine")
    class Scores(nn.Module):
        def __init__(self, features, pooling="own"):
            super().__init__()
            self.pooling, self.first = pooling, nn.Linear(features, features)
            self.tied = nn.Linear(features, features)
            self.tied.weight = self.first.weight

        def forward(self, frames, frame_counts):
            return torch.stack([score(x) for x in self.first(frames).split(frame_counts.tolist())])

    settings = {"frontend": {"kind": "mine"}, "backend": {"kind": "mine", **backend}}
    return Detector(8000, {"branch": settings})


def test_plain_module_with_tied_weights_is_trainable_and_can_be_saved():
    detector = build_detector(lambda waveform: np.reshape(waveform.numpy(), (-1, 4)))
    backend = detector.branches[0].backend
    assert (backend.training_stages, backend.pooling) == (("gradient_descent",), "own")
    save_model(detector, "model")
    assert torch.equal(load_model("model")(WAVEFORMS), detector(WAVEFORMS))


def test_front_end_sees_no_padding_and_has_the_same_random_weights_each_time():
    detector = build_detector(lambda waveform: waveform.view(-1, 4) - waveform.mean())
    padded = detector(WAVEFORMS, torch.tensor([400, 800]))
    torch.testing.assert_close(padded[:1], detector(WAVEFORMS[:1, :400]))
    first, second = (d.branches[0].frontend.state_dict() for d in (detector, build_detector()))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {"compute_frames": lambda x: x.view(4, -1)},
            "frontend mine returned the shape (2, 4, 200)",
        ),
        ({"compute_frames": lambda x: x[:4]}, "frontend mine returned the shape (2, 4)"),
        ({"compute_frames": lambda x: x[:0].view(0, 4)}, "at least one frame"),
        ({"compute_frames": lambda x: x.view(-1, 4).log()}, "frontend mine returned NaN"),
        ({"score": lambda x: x[0, :1]}, "backend mine returned (2, 1); expected a tensor (batch,)"),
        ({"score": lambda x: x.sum() / 0}, "backend mine returned NaN or infinite"),
        ({"units": 3}, "unknown key backend.units; mine takes pooling"),
        ({"classes": 3}, "backend mine supports only task=binary"),
    ],
)
def test_invalid_output_or_setting_is_named(arguments, expected):
    with pytest.raises(anger.AngerError, match=re.escape(expected)):
        build_detector(**arguments)(WAVEFORMS)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"log_mel")', '"mfcc")', "the frontend 'mfcc' is built in"),
        ('("log_mel")', "", "register_frontend takes a name"),
        ("(anger.FrontEnd)", "", "must be a subclass of FrontEnd"),
        ("self, sample_rate: int,", "self,", "LogMel.__init__ needs the parameter sample_rate"),
        ("LogMel", "Other", "already registered by log_mel.LogMel"),
        ("import anger", "import absent", "ModuleNotFoundError: No module named 'absent' ("),
        ("import anger", "import", "SyntaxError"),
    ],
)
def test_faulty_module_is_named(old, new, expected, plugin_directory):
    source = (plugin_directory / "log_mel.py").read_text()
    (plugin_directory / "faulty.py").write_text(source.replace(old, new))
    with pytest.raises(anger.AngerError, match=f"^plug-in faulty: .*{re.escape(expected)}"):
        import_plugins(["log_mel", "faulty"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent.sub", "no such module"),
        ("absent.py", "no such file"),
        ("./log_mel", "a path that ends in .py"),
        ("code", "another module is named code"),
    ],
)
def test_invalid_module_name_is_refused(name, expected, plugin_directory):
    (plugin_directory / "code.py").touch()
    with pytest.raises(anger.AngerError, match=expected):
        import_plugins([name])


def test_source_digest_covers_imported_files_as_they_were_at_import(plugin_directory):
    def get_digests():
        import_plugins(["log_mel"])
        settings = {"frontend": {"kind": "log_mel"}, "backend": {"kind": "gmm"}}
        return list_source_digests(Detector(8000, {"branch": settings}).modules())

    helper = plugin_directory / "constants.py"
    helper.write_text("FLOOR = 1")
    edit_plugin(plugin_directory / "log_mel.py", "import anger", "import anger, constants")
    (first,) = get_digests()
    helper.write_text("FLOOR = 2")
    assert get_digests() == [first]
    edit_plugin(helper, "2", "3")
    assert get_digests() != [first]
    edit_plugin(helper, "3", "1")
    edit_plugin(plugin_directory / "attention.py", "64", "65")
    assert get_digests() == [first]
