"""Back ends: feature frames to one score per utterance."""
