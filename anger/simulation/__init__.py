"""Telephone channel, noise, augmentation, and synthetic voices and calls."""
