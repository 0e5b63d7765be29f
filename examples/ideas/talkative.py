"""A scorer for espnet2_aac: the longer the clip, the more words its caption should have."""

from espnet2_aac import Candidates


class Talkative:
    def __init__(self, device: str, words_per_second: float = 0.5) -> None:
        self.words_per_second = words_per_second

    def __call__(self, clip: Candidates) -> list[float]:
        wanted = self.words_per_second * len(clip.audio(8000)) / 8000
        return [-abs(len(text.split()) - wanted) / 10 for text in clip.texts]
