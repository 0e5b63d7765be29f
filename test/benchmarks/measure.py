"""Time and peak memory of a function, and the machine's rate of matrix products."""

import ctypes
import gc
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from espnet2_aac.model.precision import fp32_product

_PRODUCTS = re.compile(r"linear_pointwise|::(add|b)?mm$|mkldnn_convolution|flash_attention")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # the peak above what was in use before


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def once(function, device):
    gc.collect()
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident("VmRSS")
    else:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    started = time.perf_counter()
    function()
    if device != "cpu":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    peak = _resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    return Cost(seconds, (peak - before) / 1e6)


def in_turn(functions, device, rounds):
    """Each function's median cost. They alternate, so that a busy moment hits all alike."""
    costs = zip(*([once(function, device) for function in functions] for _ in range(rounds)), strict=True)
    return [
        Cost(statistics.median(c.seconds for c in own), statistics.median(c.megabytes for c in own)) for own in costs
    ]


def seconds_in_products(function):
    """The time that `function` spends inside a CPU's matrix products, convolutions and fused attention."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(own.self_cpu_time_total for own in profile.key_averages() if _PRODUCTS.search(own.key)) / 1e6


@torch.no_grad()
def matmul_rate(device):
    """The best fp32 FLOP/s that either of PyTorch's kernels reaches on a large square product."""
    size = 2048 if device == "cpu" else 8192
    x = torch.randn(size, size, device=device)
    packed = fp32_product(x, True)
    kernels = [lambda: x @ x, lambda: packed(x, None)]
    return 2 * size**3 / min(once(kernel, device).seconds for kernel in kernels * 4)


def describe(device):
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    has = torch.cpu.get_capabilities()
    found = [
        name for name in ("avx2", "avx512_f", "avx512_bf16", "avx512_vnni", "amx_bf16", "amx_int8") if has.get(name)
    ]
    return f"{has.get('cpu_name')} ({', '.join(found)}), {torch.get_num_threads()} threads"
