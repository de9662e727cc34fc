"""Write docs/api.md from the docstrings of the public API. Run it with `make docs`."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from anger.models.registry import BACK_ENDS, FRONT_ENDS

SECTIONS = {
    "Detection": [
        "anger:load",
        "anger.inference.call_detector:CallDetector",
        "anger.inference.stream:Stream",
        "anger.inference.stream:score_streams",
        "anger.inference.results:Result",
        "anger.inference.results:Channel",
        "anger.inference.results:Speaker",
        "anger.inference.results:Alert",
        "anger.inference.results:Turn",
        "anger:AngerError",
    ],
    "Front ends": ["anger.features.frontend:FrontEnd", *FRONT_ENDS.values()],
    "AR filter and GMMs": ["anger:ARFilter", "anger:DiagonalGMM", "anger:fit_gmms"],
    "Back ends and detectors": [
        "anger.models.backends.base:BackEnd",
        "anger.models.backends.pooled:PooledBackEnd",
        *BACK_ENDS.values(),
        "anger.models.detector:Branch",
        "anger.models.detector:Detector",
    ],
    "Plug-ins": [
        "anger:register_frontend",
        "anger:register_backend",
        "anger.plugins:import_plugins",
    ],
    "Voice activity detection": [
        "anger.audio.speech:keep_speech",
        "anger.audio.speech:locate_speech",
        "anger.audio.speech:speech_finder",
        "anger.audio.speech:VoiceActivityDetector",
        "anger.audio.vad_config:VADConfig",
        "anger.audio.spans:Segmenter",
    ],
}


def format_docstring(member: Any) -> str:
    """Convert the sections of a Google-style docstring to Markdown lists."""
    text = inspect.cleandoc(member.__doc__)
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"^(Args|Attributes|Returns|Yields|Raises):$", r"*\1*\n", text, flags=re.M)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4}", "", text, flags=re.M)


def format_signature(function: Any) -> str:
    """Return the parameters and their defaults, without annotations."""
    if isinstance(function, property) or function.__name__.endswith("Error"):
        return ""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def build_reference() -> str:
    """Return the Markdown of the whole reference."""
    blocks = ["# API reference", "`make docs` builds this page from the docstrings."]
    for title, paths in SECTIONS.items():
        blocks.append(f"## {title}")
        for path in paths:
            member, (module, name) = resolve_name(path), path.split(":")
            code = f"```py\nfrom {module} import {name}\n{name}{format_signature(member)}\n```"
            blocks += [f"### `{name}`", code, format_docstring(member)]
            for method_name, method in vars(member).items() if inspect.isclass(member) else ():
                is_method = inspect.isfunction(method) or isinstance(method, property)
                if is_method and method.__doc__ and not method_name.startswith("_"):
                    heading = f"#### `{name}.{method_name}{format_signature(method)}`"
                    blocks += [heading, format_docstring(method)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_reference(), "utf-8")
