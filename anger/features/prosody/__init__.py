"""The prosodic and voice quality features of System 1 in Neiberg and Elenius (2008)."""

from anger.features.prosody.frontend import Prosody

__all__ = ["Prosody"]
