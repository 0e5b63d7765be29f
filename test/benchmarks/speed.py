"""Ours against the stock stack, at the paper's size, in fp32, on a 22.5 s clip: python -m test.benchmarks.speed

The weights are random, which is our worst case: samples share almost no prefix, and none ends early.
Both sides generate 29 tokens, beam search too.
"""

import argparse
import copy
import importlib.util
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers.modeling_outputs import BaseModelOutput

from espnet2_aac.bin.command import command
from espnet2_aac.decode.rerank import rerank, with_scores
from espnet2_aac.decode.sampling import sample
from espnet2_aac.decode.scorers import Candidates, EncoderScore
from espnet2_aac.decode.search import search
from espnet2_aac.embedders import EMBEDDERS
from espnet2_aac.encoders.base import build_encoder, extract_features, pad
from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.losses import info_nce
from espnet2_aac.settings.inference import PAPER_WEIGHTS, BeamConf, InferenceConfig, SampleConf
from espnet2_aac.settings.model import Architecture
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.store.tokenizer import CaptionTokenizer
from test.benchmarks.measure import in_turn, matmul_rate
from test.support import stock

SAMPLES, TOKENS, STEPS, WIDTH = 360_000, 1120, 373, 768
SAMPLING, BEAM = SampleConf(min_length=29), BeamConf(min_length=29, max_length=30)
BEATS_FLOP = 10 * (24 * TOKENS * WIDTH**2 + 4 * TOKENS**2 * WIDTH) + 2 * TOKENS * WIDTH * 48 * 128
SAMPLING_FLOP = (1 + 28 * 50) * (6 * (28 * WIDTH**2 + 4 * STEPS * WIDTH) + 2 * 50265 * WIDTH) + 6 * 4 * STEPS * WIDTH**2


class Skipped(Exception):
    pass


class Benchmark:
    """Each row returns ours, then the stock functions by name, then the arithmetic that ours needs."""

    def __init__(self, device, scratch):
        torch.manual_seed(0)
        self.device, self.scratch = device, scratch
        self.model = CaptionModel(Architecture(embedding_size=384)).to(device).eval()
        self.bart = stock.stock_bart(self.model)
        self.wave = 0.1 * torch.randn(SAMPLES, device=device)
        self._beats = None

    def beats_pair(self):
        if importlib.util.find_spec("espnet2") is None:
            raise Skipped("ESPnet is not installed")
        if self._beats is None:
            theirs = stock.espnet_beats(self.scratch / "beats.pt").to(self.device)
            self._beats = build_encoder("beats", {"checkpoint": str(self.scratch / "beats.pt")}).to(self.device), theirs
        return self._beats

    @torch.no_grad()
    def stock_features(self, clips=1):
        return self.beats_pair()[1](*pad([self.wave] * clips))[:2]

    def stock_sample_and_score(self, memory):
        sequences = stock.stock_sample(self.bart, memory, SAMPLING)
        assert sequences.shape == (50, 30)
        return sequences, stock.stock_log_probs(self.bart, memory, sequences)

    def sampling(self):
        encoded = self.model.encode(*pad([torch.randn(TOKENS, WIDTH, device=self.device)]))

        def ours():
            [sequences] = sample(self.model.decoder.start(encoded), SAMPLING, [0])
            assert [len(sequence.tokens) for sequence in sequences] == [29] * 50

        return ours, {"transformers": lambda: self.stock_sample_and_score(encoded.memory)}, SAMPLING_FLOP

    def beats(self):
        encoder = self.beats_pair()[0]
        return lambda: extract_features(encoder, [self.wave]), {"ESPnet's BEATs": self.stock_features}, BEATS_FLOP

    def caption(self):
        encoder = self.beats_pair()[0]
        try:
            tokenizer = CaptionTokenizer.from_pretrained(TrainConfig.tokenizer)
            embed = EMBEDDERS.build("sentence_transformers", {}, self.device)
        except AacError as error:
            raise Skipped(str(error)) from error

        def ours():
            features = extract_features(encoder, [self.wave])
            [nbest] = search(
                [self.model], tokenizer.decode, [features], ["clip"], InferenceConfig(sample_conf=SAMPLING)
            )
            scores = {
                "decoder": [[hypothesis.log_prob for hypothesis in nbest.hypotheses]],
                "encoder": EncoderScore([(embed, 384)]).batch(
                    [Candidates(nbest.hypotheses, nbest.audio_embedding, None)]
                ),
            }
            rerank(with_scores([nbest.hypotheses], scores), PAPER_WEIGHTS, None)

        def stock_sampling():
            encoded = self.model.encode(*self.stock_features())  # transformers' own Conformer
            sequences, log_probs = self.stock_sample_and_score(encoded.memory)
            vectors = torch.from_numpy(embed([tokenizer.decode(row) for row in sequences.tolist()])).to(self.device)
            (0.3 * log_probs + 0.7 * F.cosine_similarity(encoded.embedding, vectors)).argmax()

        def stock_beam():
            assert len(stock.stock_beam(self.bart, self.model.encode(*self.stock_features()).memory, BEAM)) == 30

        return ours, {"stock, sampling": stock_sampling, "stock, beam of 4": stock_beam}, None

    def update(self):
        encoder, config = self.beats_pair()[0], TrainConfig.from_conf({}, "the defaults")

        from espnet2_aac.fileio.ark import append_matrix, read_matrix
        from espnet2_aac.tasks.espnet_model import ESPnetAACModel
        from espnet2_aac.tasks.optimizers import build_optimizer

        with (self.scratch / "feats.ark").open("wb") as ark:
            offset, checksum = append_matrix(
                ark, "clip", extract_features(encoder, [self.wave])[0].cpu().numpy(), config.feats_bits
            )
        texts = [torch.randint(4, 50000, (length,), device=self.device) for length in (10, 12, 14, 20)]
        embeddings = torch.randn(4, 384, device=self.device)
        wrapper = ESPnetAACModel(copy.deepcopy(self.model), None, 8, config).train()
        front, bart = self.model.train(), self.bart.train()
        stock_parameters = [p for name, p in front.named_parameters() if not name.startswith("decoder.")]
        optimizers = (
            build_optimizer(config, wrapper),
            torch.optim.AdamW([*stock_parameters, *bart.model.decoder.parameters()]),
        )

        def step(loss, optimizer):
            loss.backward()
            torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 1.0)
            optimizer.step()
            optimizer.zero_grad()

        @torch.enable_grad()
        def ours():
            features = [torch.from_numpy(read_matrix(f"{ark.name}:{offset}", checksum)).to(self.device) for _ in texts]
            step(wrapper(*pad(features), *pad(texts), torch.arange(4), embeddings)[0].sum(), optimizers[0])

        @torch.enable_grad()
        def theirs():
            encoded = front.encode(*self.stock_features(4))
            labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
            loss = bart(encoder_outputs=BaseModelOutput(last_hidden_state=encoded.memory), labels=labels).loss
            step(loss + info_nce(encoded.embedding, embeddings, 0.5), optimizers[1])

        return ours, {"stock, encoder in the loop": theirs}, None


ROWS = {
    "sampling": "Sampling 50 captions and scoring them",
    "beats": "BEATs features",
    "caption": "Audio to reranked caption",
    "update": "A training update, 4 clips",
}


@command()
@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is shown")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    rate = matmul_rate(args.device)
    print(f"{args.device}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s in matrix products\n")
    print(
        "| Task | Against | Ours | Theirs | Ratio | Peak memory, ours / theirs | Share of that rate |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(args.device, Path(scratch))
        for name in (name for name in ROWS if name in args.rows):
            try:
                ours, others, flop = getattr(benchmark, name)()
            except Skipped as reason:
                print(f"| {ROWS[name]} | skipped: {reason} |")
                continue
            own, *costs = in_turn([ours, *others.values()], args.device, args.rounds)
            share = f"{flop / own.seconds / rate:.0%}" if flop else ""
            for against, cost in zip(others, costs, strict=True):
                times = f"{own.seconds:.2f} s | {cost.seconds:.2f} s | {cost.seconds / own.seconds:.2f}×"
                print(
                    f"| {ROWS[name]} | {against} | {times} | {own.megabytes:.0f} / {cost.megabytes:.0f} MB | {share} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
