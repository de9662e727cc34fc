"""Front ends: modules that map waveforms to frames of features."""
