"""The review page: calls ranked by score, with their audio and with turns to label."""

import base64
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
import numpy as np
from tqdm import tqdm

from anger.data.digests import compute_digest
from anger.data.labels import DEFAULT_TARGET
from anger.errors import AngerError
from anger.inference.result_file import Record, Source, identify_source
from anger.reporting.call_audio import AUDIO_SUFFIX, AudioDirectory, CallAudio, encode_recording
from anger.reporting.suggestions import suggest_turns
from anger.text import escape_control_characters

MAX_EMBEDDED_BYTES = 18_000_000  # 24 MB in base64
_MAX_SUGGESTIONS = 500
_TURN_FIELDS = ("channel", "start", "end", "score", "angry", "speaker", "label")

type _Call = dict[str, Any]  # what the page's scripts read


class CallsReport(NamedTuple):
    """The page's `html`, and the keys of the recordings that it plays from its `AudioDirectory`."""

    html: str
    linked_keys: set[str]


def build_calls_report(
    records: Sequence[Record], audio_directory: AudioDirectory, base_directory: Path
) -> CallsReport:
    """Render the page, and store the audio that does not fit in it.

    Args:
        records: One record per call, from `build_record`.
        audio_directory: The directory beside the page.
        base_directory: Where the records' relative names are tried if a recording has moved.
    """
    targets = sorted({record.get("target", DEFAULT_TARGET) for record in records})
    if len(targets) > 1:
        raise AngerError(
            f"the results are of models for different targets ({', '.join(targets)}); "
            "use one --output for each"
        )
    ranked = sorted(records, key=_get_sort_key)
    calls = [_describe_call(record) for record in ranked]
    embedded, linked_keys = _add_audio(calls, ranked, audio_directory, base_directory)
    suggestions = _list_suggestions(calls)
    directory = audio_directory.path
    # The second URL works when the page alone is moved on this machine.
    directory_urls = [quote(os.fsencode(directory.name)), directory.absolute().as_uri()]
    data = {
        "id": compute_digest(suggestions),
        "target": targets[0] if targets else DEFAULT_TARGET,
        "calls": calls,
        "suggestions": suggestions,
        "audioDirectories": directory_urls if linked_keys else [],
        "audioDirectoryName": escape_control_characters(directory.name) if linked_keys else "",
        "audioSuffix": AUDIO_SUFFIX,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.get_template("calls.html.jinja").render(
        data=data,
        target=data["target"],
        flagged_count=sum(call["angry"] for call in calls),
        models=sorted({(escape_control_characters(r["model"]), r["threshold"]) for r in records}),
        embedded=embedded,
    )
    return CallsReport(html, linked_keys)


def _get_sort_key(record: Record) -> tuple[float, str]:
    margin = -math.inf if record["score"] is None else record["score"] - record["threshold"]
    return -margin, record["path"]


def _describe_call(record: Record) -> _Call:
    source = Source(**record["source"])
    return {
        "name": escape_control_characters(record["path"]),
        "key": source.digest and compute_digest(source.content_key),
        "message": escape_control_characters(record.get("message", "")),
        "parties": record.get("speakers") or record["channels"],
        "turns": [[turn.get(field) for field in _TURN_FIELDS] for turn in record["turns"]],
        **{
            field: record.get(field) for field in ("status", "score", "angry", "threshold", "label")
        },
    }


def _add_audio(
    calls: list[_Call], records: list[Record], directory: AudioDirectory, base_directory: Path
) -> tuple[dict[str, str], set[str]]:
    """Complete `calls`, and return the embedded audio in base64 by key, and the other keys."""

    def load_audio(item: tuple[_Call, Record]) -> tuple[CallAudio | None, bool]:
        call, record = item
        try:
            path = _locate_recording(record, base_directory)
            stored = directory.read_audio(call["key"])
            audio = stored or encode_recording(path)
        except AngerError as error:
            message = f"The audio could not be read again: {error}"
            call["message"] = escape_control_characters(message)
            return None, False
        call.update(path=_format_manifest_path(path), seconds=audio.seconds)
        call["waveforms"] = audio.waveforms
        return audio, stored is not None

    embedded, linked_keys, remaining_bytes = dict[str, str](), set[str](), MAX_EMBEDDED_BYTES
    items = [(call, record) for call, record in zip(calls, records, strict=True) if call["turns"]]
    thread_count = os.cpu_count() or 1
    progress = tqdm(total=len(items), unit="call", disable=None, leave=False)
    with ThreadPoolExecutor(thread_count) as pool, progress:
        for batch in batched(items, 8 * thread_count):  # bounds the audio in memory
            loaded = zip(batch, pool.map(load_audio, batch), strict=True)
            for (call, _), (audio, is_stored) in loaded:
                progress.update()
                if audio is None or call["key"] in embedded or call["key"] in linked_keys:
                    continue
                if len(audio.encoded) <= remaining_bytes:
                    remaining_bytes -= len(audio.encoded)
                    embedded[call["key"]] = base64.b64encode(audio.encoded).decode()
                    continue
                linked_keys.add(call["key"])
                if not is_stored:
                    directory.write_audio(call["key"], audio)
    return embedded, linked_keys


def _locate_recording(record: Record, base_directory: Path) -> str:
    """Return the absolute path of a file with the content that `record` describes."""
    source = Source(**record["source"])
    if source.digest is None:  # a pipe can be read only once
        raise AngerError("it is not a regular file")
    for path in (source.path, str(base_directory.absolute() / record["path"])):
        if identify_source(path, source).digest == source.digest:
            return path
    raise AngerError(f"{source.path} is missing, or has changed since it was scored")


def _format_manifest_path(path: str) -> str:
    """Return the absolute `path`, as a URL if a manifest's cell cannot hold it literally."""
    text = Path(path).as_posix()
    is_literal = text == escape_control_characters(text).strip() and "\\" not in text
    return text if is_literal else Path(path).as_uri()


def _list_suggestions(calls: list[_Call]) -> list[tuple[int, int, float, float]]:
    """Return the call index, turn index, size and cutoff of each suggestion."""
    playable = {call["key"]: index for index, call in enumerate(calls) if "path" in call}
    positions, margins, keys = [], [], []
    for key, call_index in playable.items():
        for turn_index, (channel, start, _, score, *_) in enumerate(calls[call_index]["turns"]):
            positions.append((call_index, turn_index))
            margins.append(score - calls[call_index]["threshold"])
            keys.append((key, channel, start))
    suggestions = suggest_turns(np.array(margins), keys, _MAX_SUGGESTIONS)
    return [(*positions[position], size, cutoff) for position, size, cutoff in suggestions]
