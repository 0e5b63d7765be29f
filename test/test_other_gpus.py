"""What differs between GPUs: the build of PyTorch that the installer picks, and the kernels that cuDNN may use."""

import shutil

import pytest
import torch

from espnet2_aac import Captioner
from espnet2_aac.config.inference import BeamConf, SampleConf
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.sampling import sample
from espnet2_aac.decode.search import force
from espnet2_aac.devices import usable_device
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from test.support import shell, tiny

# It is every program of the environment. As uv, it logs its arguments and the pins that it is given.
STUB = r"""#!/usr/bin/env bash
case "${0##*/} $*" in
    "python3 --version") echo Python 3.12.0 ;;
    "python3 -m venv --clear "*)
        mkdir -p "$4/bin" && for name in python3 uv espnet2-aac; do cp "$0" "$4/bin/$name"; done ;;
    "uv pip freeze"*) printf '%s\n' numpy==2 nvidia-nccl-cu13==2 torch==2 torch-complex==1 triton==3 ;;
    "uv "*)
        [[ $* != *unreachable* ]] || exit 2
        echo "$*" >>"$LOG"
        while (($#)); do if [[ $1 == --requirements ]]; then cat -- "$2" >"$LOG.pins"; fi; shift; done ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    """Runs a copy of the script. Returns the calls to uv that change something, and the packages last asked for."""
    (tmp_path / "tools").mkdir()
    for name in "tools/install.sh", "tools/requirements.txt", "setup.py":
        shutil.copy(tiny.ROOT / name, tmp_path / name)
    (stub := tmp_path / "python3").write_text(STUB)
    stub.chmod(0o755)

    def run(*words, succeeds=True):
        for path in (log := tmp_path / "log"), (pins := tmp_path / "log.pins"):
            path.write_text("")
        shell.run([tmp_path / "tools/install.sh", *words], succeeds=succeeds, PYTHON=stub, LOG=log)
        calls = [line for line in log.read_text().splitlines() if "--dry-run" not in line]
        return calls, {line.partition("==")[0] for line in pins.read_text().splitlines()}

    return run


def test_another_build_comes_without_the_default_ones_cuda_and_is_remembered(install, tmp_path):
    (call,), default_pins = install()
    assert "--torch-backend" not in call and "nvidia-cublas" in default_pins

    (removal, call), pins = install("--torch", "cpu")
    assert removal.split()[-3:] == ["nvidia-nccl-cu13", "torch", "triton"] and "numpy" not in removal
    assert "--torch-backend cpu" in call and {"torch", "torchaudio", "torch-complex", "numpy"} <= pins
    assert {name.partition("-")[0] for name in default_pins - pins} == {"nvidia", "cuda", "triton"}

    assert install("--if-needed")[0] == []
    with (tmp_path / "tools/requirements.txt").open("a") as stream:
        stream.write("newer==1\n")
    (call,), pins = install("--if-needed")
    assert "--torch-backend cpu" in call and "newer" in pins

    (_, call), pins = install("--torch", "default")
    assert "--torch-backend" not in call and default_pins < pins


def test_a_linked_environment_of_another_checkout_is_not_replaced(install, tmp_path):
    (theirs := tmp_path / "other checkout/venv").mkdir(parents=True)
    (theirs / ".installed").write_text(stamp := f"digest  - {theirs}\n")
    (tmp_path / "tools/venv").symlink_to(theirs)
    assert install(succeeds=False)[0] == []
    assert [path.read_text() for path in theirs.iterdir()] == [stamp]


def test_a_build_that_cannot_be_had_leaves_the_environment_as_it_was(install):
    install("--torch", "cu126")
    assert install("--torch", "unreachable", succeeds=False)[0] == []
    assert install("--if-needed")[0] == install("--torch", "cu126")[0] == []


@pytest.mark.parametrize("words", [["--torch"], ["--torch", "--if-needed"], ["--torch", "a b"], ["--cpu"]])
def test_a_wrong_option_installs_nothing(install, words):
    assert install(*words, succeeds=False)[0] == []


def test_a_card_without_kernels_is_found_and_the_way_out_is_named(monkeypatch):
    from espnet2_aac.bin import recipe

    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    assert usable_device("cpu") == "cpu"
    with pytest.raises(AacError, match=r"^the device 'gpu' cannot be used \(.*\)$"):
        usable_device("gpu")
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(AacError, match=r"no kernel image.*tools/install\.sh --torch.*--ngpu 0"):
        recipe.check_gpu(1)


def test_a_captioner_starts_a_kernel_before_it_takes_a_device(finished, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(AacError, match=r"no kernel image.*tools/install\.sh --torch"):
        Captioner.from_pretrained(finished.exp / "model.zip", device="cuda", allow_import=True)


@pytest.fixture
def convolutions(monkeypatch):
    """The precision that cuDNN would use in each convolution of the test. It starts as TF32, as in PyTorch."""
    seen, real = [], torch.nn.Conv1d.forward

    def forward(self, x):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return real(self, x)

    monkeypatch.setattr(torch.nn.Conv1d, "forward", forward)
    torch.backends.cudnn.allow_tf32 = True
    yield seen
    torch.backends.cudnn.allow_tf32 = False


def test_convolutions_are_fp32_in_inference_and_the_switch_is_put_back(finished, convolutions):
    Captioner.from_pretrained(finished.exp / "model.zip", allow_import=True)(tiny.noise(1), 16000)
    assert set(convolutions) == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_convolutions_are_fp32_in_training(work, convolutions):
    assert work.run("finetune", "finetune", finetune_args="--max_epoch 4") == ["finetune"]
    assert convolutions and "tf32" not in convolutions


@pytest.mark.parametrize("loop", ["sample", "beam", "force"])
@torch.no_grad()
def test_no_decoding_loop_uses_cudnns_attention_and_the_switch_is_put_back(loop):
    model, features, allowed = tiny.caption_model(), torch.randn(30, 8), []
    stepper = model.decoder.start(model.encode(*pad([features])))
    model.decoder.bart.layers[0].register_forward_pre_hook(
        lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    {
        "sample": lambda: sample(stepper, SampleConf(), [0]),
        "beam": lambda: beam_search(stepper, BeamConf()),
        "force": lambda: force([model], [features], [[5, 6, 2]]),
    }[loop]()
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
