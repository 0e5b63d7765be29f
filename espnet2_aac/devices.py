"""Chooses a device that PyTorch can compute on, and sets which of a GPU's kernels inference may use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from espnet2_aac.errors import AacError, first_line

OTHER_BUILD = (
    "The default PyTorch needs NVIDIA's driver 580 or later, and a T4 or a newer card. For an older driver or card, "
    "install another build: tools/install.sh --torch cu126"
)

_lock = threading.Lock()
_saved_switches: list[tuple[str, str, bool]] = []  # a stack, with an entry for each open `inference_kernels`


def usable_device(name: str | torch.device | None) -> str:
    """Return the name of a device after running a kernel on it. With no `name`, choose a GPU if there is one.

    Raises:
        AacError: This build of PyTorch cannot compute on the device.
    """
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.ones(8, device=name).sum().item()  # allocating alone succeeds on a card that the build has no code for
    except (RuntimeError, AssertionError, ImportError) as error:  # the last two: a build without that backend
        way_out = f". {OTHER_BUILD}" if name.startswith("cuda") else ""
        raise AacError(f"the device {name!r} cannot be used ({first_line(error)[:100]}){way_out}") from error
    return name


@contextmanager
def inference_kernels() -> Iterator[None]:
    """Turn off the two cuDNN defaults that harm inference on a GPU: TF32, and cuDNN's attention.

    TF32 rounds the inputs of fp32 convolutions. cuDNN's attention, which PyTorch prefers from the H100 on, builds a
    plan for each new shape, and a decoding loop has a new shape at every step.

    The switches belong to the whole process. Whichever thread leaves last restores what the first one found.
    """
    cudnn: Any = torch.backends.cudnn
    cuda = torch.backends.cuda
    with _lock:
        _saved_switches.append((cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cuda.cudnn_sdp_enabled()))
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _lock:
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, attention = _saved_switches.pop()
            cuda.enable_cudnn_sdp(attention)
