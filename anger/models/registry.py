"""The front ends and back ends that a configuration can name: built-in ones, and plug-ins.

A model file selects among these kinds. It never names a class or a module to import.
"""

import inspect
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from anger.errors import AngerError
from anger.features.frontend import FrontEnd
from anger.models.backends.base import BackEnd
from anger.models.backends.pooled import PooledBackEnd
from anger.models.plugin_checks import prepare_back_end, prepare_front_end
from anger.plugins import ENVIRONMENT_VARIABLE, PLUGIN_CLASSES, import_plugins

# Imported on first use, so that a model loads only its own modules.
FRONT_ENDS = {
    "mfcc": "anger.features.mfcc:MFCC",
    "lp_mfcc": "anger.features.mfcc:LPMFCC",
    "rasta_mfcc": "anger.features.rasta_mfcc:RastaMFCC",
    "summary": "anger.features.summary:Summary",
    "encoder": "anger.features.whisper.frontend:WhisperFrontEnd",
    "self_supervised": "anger.features.self_supervised:SelfSupervisedFrontEnd",
    "prosody": "anger.features.prosody:Prosody",
}
BACK_ENDS = {
    "gmm": "anger.models.backends.gmm_pair:GMMPair",
    "logistic": "anger.models.backends.logistic:Logistic",
    "lda": "anger.models.backends.lda:LDA",
    "distilled": "anger.models.backends.distilled:Distilled",
}
_BUILT_IN_KINDS = {"frontend": FRONT_ENDS, "backend": BACK_ENDS}
# The constructor argument that the detector supplies.
_INPUT_ARGUMENTS = {"frontend": "sample_rate", "backend": "features"}
_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def build_front_end(settings: dict[str, Any], sample_rate: int) -> FrontEnd:
    """Construct the front end `settings["kind"]`, with the other settings as its arguments."""
    kind, constructor, arguments = _resolve_kind("frontend", settings)
    if kind in FRONT_ENDS:
        return constructor(sample_rate=sample_rate, **arguments)
    # Cached features require that random tensors are the same in every run.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        frontend = constructor(sample_rate=sample_rate, **arguments)
    return prepare_front_end(frontend, kind, sample_rate)


def build_back_end(settings: dict[str, Any], frontend: FrontEnd) -> BackEnd:
    """Construct the back end `settings["kind"]` for the features of `frontend`.

    The setting `feature_set` names one of `frontend.sets`, and becomes the argument `columns`.
    """
    settings = dict(settings)
    if (name := settings.pop("feature_set", None)) is not None:
        if name not in frontend.sets:
            choices = ", ".join(frontend.sets) or "none"
            raise AngerError(f"unknown feature_set {name!r}; the front end has {choices}")
        settings["columns"] = frontend.sets[name]
    kind, constructor, arguments = _resolve_kind("backend", settings)
    if _takes_pooling(constructor) and is_frame_level(frontend):
        arguments.setdefault("pooling", "mean_std")
    backend = constructor(features=frontend.features, **arguments)
    if kind in BACK_ENDS:
        return backend
    return prepare_back_end(backend, kind, arguments.get("classes"))


def is_frame_level(frontend: FrontEnd) -> bool:
    """Return whether `frontend` gives a sequence of frames rather than one vector per utterance."""
    return int(frontend.count_frames(torch.tensor([frontend.sample_rate]))) > 1


def check_plugin_class(role: str, kind: str, cls: object) -> None:
    """Raise `AngerError` unless `cls` can be registered as `kind` of `frontend` or `backend`."""
    if kind in _BUILT_IN_KINDS[role]:
        raise AngerError(f"the {role} {kind!r} is built in; register another name")
    base = FrontEnd if role == "frontend" else nn.Module
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise AngerError(f"the {role} {kind!r} must be a subclass of {base.__name__}, not {cls!r}")
    if _INPUT_ARGUMENTS[role] not in _get_parameters(cls):
        raise AngerError(f"{cls.__name__}.__init__ needs the parameter {_INPUT_ARGUMENTS[role]}")


def get_default_settings(role: str, constructor: type) -> dict[str, Any]:
    """Return the default of each settable argument; `inspect.Parameter.empty` if it has none."""
    supplied = {_INPUT_ARGUMENTS[role], "classes", _takes_pooling(constructor) and "pooling"}
    return {n: p.default for n, p in _get_parameters(constructor).items() if n not in supplied}


def _resolve_kind(role: str, settings: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    arguments = dict(settings)
    kind = arguments.pop("kind", None)
    constructor = _find_class(role, kind)
    parameters = _get_parameters(constructor)
    del parameters[_INPUT_ARGUMENTS[role]]
    if role == "backend" and "classes" in arguments.keys() - parameters:
        raise AngerError(f"backend {kind} supports only task=binary: it takes no `classes`")
    if unknown := arguments.keys() - parameters:
        supported = ", ".join(name for name in parameters if name != "classes") or "none"
        raise AngerError(f"unknown key {role}.{min(unknown)}; {kind} takes {supported}")
    if "classes" in parameters:
        arguments.setdefault("classes", None)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise AngerError(f"missing key {role}.{name}; {kind} has no default for it")
    return kind, constructor, arguments


def _find_class(role: str, kind: Any) -> Any:
    built_in, registered = _BUILT_IN_KINDS[role], PLUGIN_CLASSES[role]
    if kind in list(built_in):
        return resolve_name(built_in[kind])
    if kind not in list(registered):
        import_plugins()  # chosen by the installation and the environment, never by `kind`
    if kind not in list(registered):
        raise AngerError(
            f"unknown {role}.kind {kind!r}; choose from {', '.join([*built_in, *registered])}, or "
            f"import the plug-in that registers {kind!r} with --plugin MODULE, plugins=[MODULE] "
            f"or {ENVIRONMENT_VARIABLE}=MODULE"
        )
    return registered[kind]


def _get_parameters(constructor: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(constructor).parameters
    return {name: p for name, p in parameters.items() if p.kind in _KEYWORD_KINDS}


def _takes_pooling(constructor: type) -> bool:
    return issubclass(constructor, PooledBackEnd) and "pooling" in _get_parameters(constructor)
