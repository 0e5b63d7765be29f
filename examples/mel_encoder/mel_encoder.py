"""An audio encoder for espnet2_aac: a log-mel spectrogram, 50 frames a second."""

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchaudio.transforms import MelSpectrogram

from espnet2_aac import AudioEncoder


class MelEncoder(AudioEncoder):
    sample_rate = 16000

    def __init__(self, bins: int = 40) -> None:
        super().__init__()
        self.bins = bins
        self.mel = MelSpectrogram(self.sample_rate, n_fft=512, hop_length=320, n_mels=bins)

    def output_size(self) -> int:
        return self.bins

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # Each clip alone, so that padding cannot change its features.
        clips = [self.mel(clip[:length]).T for clip, length in zip(wave, lengths, strict=True)]
        features = [(clip + 1e-6).log() / 10 for clip in clips]
        return pad_sequence(features, batch_first=True), lengths.new_tensor([len(clip) for clip in clips])
