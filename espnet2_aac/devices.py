"""Whether PyTorch can compute on a device."""

import torch

from espnet2_aac.errors import AacError, first_line

OTHER_BUILD = (
    "The default PyTorch needs NVIDIA's driver 580 or later, and a T4 or a newer card. For an older driver or card, "
    "install another build: tools/install.sh --torch cu126"
)


def usable_device(name: str | torch.device | None) -> str:
    """`name`, or by default a GPU if there is one, once a kernel has run on it."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.ones(8, device=name).sum().item()  # allocating alone succeeds on a card that the build has no code for
    except (RuntimeError, AssertionError, ImportError) as error:  # the last two: a build without that backend
        way_out = f". {OTHER_BUILD}" if name.startswith("cuda") else ""
        raise AacError(f"the device {name!r} cannot be used ({first_line(error)[:100]}){way_out}") from error
    return name
