"""Corpora, folds and the feature cache."""
