"""A front end of your own: log mel energies.

anger train plugins=[log_mel] frontend=log_mel frontend.bands=20 output_dir=outputs/log-mel
anger detect call.wav --plugin log_mel --model outputs/log-mel/model.safetensors
"""

from torch import Tensor
from torchaudio.transforms import MelSpectrogram

import anger


@anger.register_frontend("log_mel")
class LogMel(anger.FrontEnd):
    """Log mel energies every 10 ms, minus their overall mean, which removes the gain."""

    def __init__(self, sample_rate: int, bands: int = 24) -> None:
        super().__init__()
        self.features = bands
        self.spectrogram = MelSpectrogram(
            sample_rate,
            n_fft=sample_rate * 32 // 1000,
            hop_length=sample_rate // 100,
            n_mels=bands,
            pad_mode="constant",  # the default fails on clips shorter than half a window
        )

    def compute_frames(self, waveform: Tensor) -> Tensor:
        """Map one utterance `(samples,)` to `(frames, bands)`."""
        energies = (self.spectrogram(waveform).T + 1e-8).log()
        return energies - energies.mean()
