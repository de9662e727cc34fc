"""Audio decoding, resampling and voice activity detection."""
