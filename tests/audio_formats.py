"""The audio formats that tests convert recordings to."""

import shutil
import subprocess

import pytest

# File name -> the conversion: FFmpeg's options, or sox's after "sox".
LOSSLESS = {
    "pcm24.wav": "-c:a pcm_s24le",
    "pcm32.wav": "-c:a pcm_s32le",
    "float32.wav": "-c:a pcm_f32le",
    "float64.wav": "-c:a pcm_f64le",
    "rf64.wav": "-rf64 always",
    "broadcast.wav": "-write_bext 1",
    "a.flac": "",
    "a.aiff": "",
    "a.au": "",
    "a.caf": "",
    "a.w64": "",
    "alac.m4a": "-c:a alac",
    "flac.mka": "-c:a flac",
    "a.sph": "sox",
    "a.sln": "-f s16le",
}
LOSSY = {
    "ulaw.wav": "-c:a pcm_mulaw",
    "alaw.wav": "-c:a pcm_alaw",
    "pcm8.wav": "-c:a pcm_u8",
    "ima.wav": "-c:a adpcm_ima_wav",
    "ms.wav": "-c:a adpcm_ms",
    "g726.wav": "-c:a g726",
    "g722.wav": "-ar 16000 -c:a g722",
    "gsm.wav": "sox -e gsm-full-rate",
    "a.gsm": "sox",
    "a.amr": "sox -C 7 -t amr-nb",
    "a.wav49": "sox -e gsm-full-rate -t wav",
    "a.vox": "sox",
    "a.g722": "-ar 16000 -f g722",
    "a.sln16": "-ar 16000 -f s16le",
    "a.sln44": "-ar 44100 -f s16le",
    "a.ulaw": "-f mulaw",
    "a.ALAW": "-f alaw",
    "a.mp3": "-ar 22050",
    "aac.m4a": "-ar 16000",
    "vorbis.ogg": "-ar 22050 -c:a libvorbis",
    "a.opus": "-c:a libopus -compression_level 0",
    "opus.webm": "-c:a libopus -compression_level 0",
}
FORMATS = LOSSLESS | LOSSY


def convert_audio(source, name, options=None):
    """Convert the WAV file `source` to the file `name` in the same directory."""
    path, options = source.with_name(name), (options or FORMATS[name]).split()
    if options[:1] == ["sox"]:
        command = ["sox", source, *options[1:], path]
    else:
        command = ["ffmpeg", "-nostdin", "-v", "error", "-i", source, *options, path]
    if not path.exists() and (not shutil.which(command[0]) or subprocess.call(command)):
        pytest.skip(f"{command[0]} is missing or cannot write {name}")
    return path
