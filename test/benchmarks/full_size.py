"""The paper's batches on a GPU, and what its recipe's arithmetic would take: python -m test.benchmarks.full_size

The weights are random, and the clips are from 15 to 30 s long, as Clotho's are. Reading from disk is not counted.
"""

import argparse
from functools import partial

import torch

from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.config.model import Architecture
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.decode.search import search
from espnet2_aac.encoders.base import build_encoder, extract_features, pad
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.precision import Arithmetic
from espnet2_aac.train.objective import ESPnetAACModel
from espnet2_aac.train.optimizer import build_optimizer
from test.benchmarks.measure import describe, in_turn

PRETRAINING, FINETUNING, DECODED = 38_000 + 50_000, 3839, 2 * 1045  # clips
TRAINED = 10 * PRETRAINING + 40 * FINETUNING


def tasks(clips, device):
    """Each one's title, the recipe's clips that go through it, and a function that takes `clips` of them."""
    encoder, model = build_encoder("beats", {"checkpoint": None}).to(device), CaptionModel(Architecture()).to(device)
    waves = [0.1 * torch.randn(int(16000 * seconds), device=device) for seconds in torch.linspace(15, 30, clips)]
    features = extract_features(encoder, waves)
    texts = pad([torch.randint(4, 50000, (10 + clip % 12,), device=device) for clip in range(clips)])
    rest = {"text_clip": torch.arange(clips, device=device), "embedding": torch.randn(clips, 768, device=device)}

    def update(wrapper, optimizer, speech, amp):
        with torch.autocast(device, torch.bfloat16, enabled=amp):
            loss = wrapper.train()(*pad(speech), *texts, **rest)[0].sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(wrapper.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def decode():
        search([model.eval()], str, [features], list(map(str, range(clips))), InferenceConfig())

    for precision in "fp32", "bf16":
        wrap = Arithmetic(precision, device).wrap
        yield (
            f"Dumping, {precision}",
            PRETRAINING + FINETUNING + DECODED,
            wrap(partial(extract_features, encoder, waves)),
        )
        yield f"Sampling, {precision}", DECODED, wrap(decode)
        for kind, own, speech in ("dumped", None, features), ("raw", encoder, waves):
            config = TrainConfig.from_conf({"feats_type": kind}, "the defaults")
            wrapper = ESPnetAACModel(model, own, 8, config)
            step = partial(update, wrapper, build_optimizer(config, wrapper), speech, precision == "bf16")
            yield f"Training on {kind} features, {precision}", TRAINED, step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clips", type=int, default=32)
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(f"{describe(args.device)}\n\n| Task | {args.clips} clips | Peak memory | In the recipe |\n|---|---|---|---|")
    for title, total, function in tasks(args.clips, args.device):
        function()
        [cost] = in_turn([function], args.device, 3)
        minutes = cost.seconds * total / args.clips / 60
        print(f"| {title} | {cost.seconds:.3f} s | {cost.megabytes / 1e3:.1f} GB | {minutes:.1f} min |", flush=True)


if __name__ == "__main__":
    main()
