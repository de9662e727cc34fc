"""Detection in recorded calls and live streams, and recalibration of a trained model."""
