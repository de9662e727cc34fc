"""Commands that produce the published results and the shipped models."""
