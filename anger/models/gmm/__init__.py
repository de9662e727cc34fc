"""Diagonal Gaussian mixture models and their EM training."""
