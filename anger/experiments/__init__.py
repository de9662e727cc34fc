"""Whole runs: from a typed config to an output directory."""
