"""Whisper's encoder as a front end."""
