"""The sample's embedder. Its code is part of the cache's key, so it never changes."""

import numpy as np


class Lengths:
    def __init__(self, device):
        pass

    def __call__(self, texts):
        return np.array([[len(text), len(text.split()), 1] for text in texts], dtype=np.float32)
