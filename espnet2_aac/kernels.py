"""`F.linear` in each precision, for a weight (N, K) that stays the same. Inputs and results are fp32.

A CPU uses the oneDNN operators that `torch.compile` would choose: PyTorch's default BLAS is up to several times
slower. With `pack`, the weight is laid out for them once.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

type Product = Callable[[Tensor, Tensor | None], Tensor]  # of the input (..., K) and the bias

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_INSTRUCTIONS = {"bf16": ("avx512_bf16", "amx_bf16"), "int8": ("avx512_vnni", "avx_vnni", "amx_int8")}
_USUAL_ROWS = 64  # a hint for the layout, which serves any number


@cache
def is_native(precision: str) -> bool:
    """Whether this CPU computes in it. If not, values are rounded to it and multiplied in fp32."""
    has = torch.cpu.get_capabilities()
    return precision == "fp32" or (_HAS_ONEDNN and any(map(has.get, _INSTRUCTIONS[precision])))


def fp32_product(weight: Tensor, pack: bool) -> Product:
    if not (_HAS_ONEDNN and weight.is_cpu):
        return lambda x, bias: F.linear(x, weight, bias)
    if pack:
        own = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    else:  # any other strides get a slow kernel
        own = weight if weight.T.is_contiguous() else weight.contiguous()
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise.default(x, own, bias, "none", [], "")


def bf16_product(weight: Tensor, pack: bool) -> Product:
    dtype = torch.float32 if weight.is_cpu and not is_native("bf16") else torch.bfloat16
    product = fp32_product(weight.bfloat16().to(dtype), pack)
    return lambda x, bias: product(x.bfloat16().to(dtype), None if bias is None else bias.to(dtype)).float()


def int8_product(weight: Tensor, pack: bool) -> Product:
    """Each row of the weight and of the input has its own scale, so no token's rounding depends on another's."""
    scales = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).clamp_(min=1e-20) / 127  # `abs` would copy it
    whole = (weight / scales[:, None]).round_()
    sums, multiply = whole.sum(dim=1) * scales, _byte_product(whole, scales, pack)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        levels, step, least = _to_bytes(x)
        y = multiply(levels)
        y = y.mul_(step) if bias is None else torch.addcmul(bias, y, step, out=y)
        return y.addcmul_(least, sums)

    return product


def _to_bytes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Levels (..., K) from 0 to 255, and each row's step and least value (..., 1): `x` ≈ levels × step + least.

    The operator was made for embedding tables, and no other does this in one pass. It ends each row with the two
    floats. It skips a NaN, which the row's sum carries on.
    """
    rows = torch.ops.quantized.embedding_bag_byte_prepack.default(x)
    floats = rows[..., -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return rows[..., :-8], floats[..., :1], floats[..., 1:].add(x.sum(dim=-1, keepdim=True), alpha=0)


def _byte_product(whole: Tensor, scales: Tensor, pack: bool) -> Callable[[Tensor], Tensor]:
    """Multiplies unsigned bytes (..., K) by a weight, given as whole numbers (N, K) and the scale of each row."""
    if not is_native("int8"):
        plain = fp32_product(whole * scales[:, None], pack)
        return lambda levels: plain(levels.float(), None)
    packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8).contiguous(), [_USUAL_ROWS, whole.size(1)])
    rest = (1.0, 0, packed, scales, torch.zeros(len(scales), dtype=torch.long), None, 1.0, 0, torch.float32)
    return lambda levels: torch.ops.onednn.qlinear_pointwise.default(levels, *rest, "none", [], "")


PRODUCTS = {"fp32": fp32_product, "bf16": bf16_product, "int8": int8_product}
