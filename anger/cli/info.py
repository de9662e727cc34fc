"""`anger info`: print a model's configuration and provenance."""

from collections.abc import Mapping

from anger.cli.options import ArgumentParser, add_plugin_option


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = ArgumentParser(
        prog="anger info", description="Print a model's configuration and provenance."
    )
    parser.add_argument(
        "model",
        nargs="?",
        default="accurate",
        help="accurate (default), compact, or a model file or directory",
    )
    add_plugin_option(parser)
    name = parser.parse_args(argv).model

    from anger.data.labels import DEFAULT_POSITIVE
    from anger.models.serialization import load_model, locate_model
    from anger.text import escape_control_characters

    model, path = load_model(name), locate_model(name)
    labels = model.target_labels or DEFAULT_POSITIVE
    fields = {
        "file": f"{path} ({path.stat().st_size / 1e6:.2f} MB)",
        "sample rate": f"{model.sample_rate} Hz; takes audio from {model.lowest_sample_rate} Hz up",
        **({"classes": ", ".join(model.class_names)} if model.class_names else {}),
        "target": f"{model.target_name}; labels {', '.join(map(str, labels))}",
        "threshold": f"{float(model.threshold):+.2f}; a higher score is {model.target_name}",
        **{f"branch {name}": branch for name, branch in model.config["branches"].items()},
        **model.provenance,
    }
    for key in ("speakers", "recordings"):
        if isinstance(fields.get(key), list):
            fields[key] = f"{len(fields[key]):,}"
    width = max(map(len, fields))
    for label, value in fields.items():
        print(escape_control_characters(f"{label.ljust(width)}  {_format_value(value)}"))


def _format_value(value: object, nested: bool = False) -> str:
    if not isinstance(value, Mapping):
        return str(value)
    parts = [
        f"{key} {_format_value(item, True)}" for key, item in value.items() if item is not None
    ]
    return f"({', '.join(parts)})" if nested else ", ".join(parts)
