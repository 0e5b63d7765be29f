"""The matrix product that inference spends its time in."""

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where no gradient is needed on a CPU.

    Both compute in fp32. PyTorch's default BLAS is up to several times slower on the short, wide
    products of decoding; this is the operator that `torch.compile` puts in its place.
    """
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear` on top of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_fast_linear(module: nn.Module) -> None:
    """Turn the plain Linear layers in another library's module into ours. They keep their parameters."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
