"""Before any dump: do the clips and captions fit the model? Pre-training clips that do not are left out."""

import bisect
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cache, cached_property

from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config.model import NO_AUDIO
from espnet2_aac.dumps.audio import Audio, require_few_bad
from espnet2_aac.dumps.components import encoder_id
from espnet2_aac.dumps.workspace import LEFT_OUT_FILE, write_left_out
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.experiment import Experiment

logger = logging.getLogger(__name__)

_SURELY_TOO_LONG = 1.5  # times the model's limit. Trying such a clip could take all the memory


def check_captions(experiment: Experiment, set_name: str, captions: Iterable[tuple[str, str]]) -> None:
    """Raise if a clip's caption has more tokens than the decoder has positions."""
    tokenizer, limit = experiment.workspace.tokenizer.load(), experiment.pretrain.max_caption_tokens
    for key, text in captions:
        if (tokens := len(tokenizer.encode(text))) > limit:
            raise AacError(
                f"data/{set_name}: a caption of {key} has {tokens} tokens, and the decoder takes {limit}. "
                "Shorten it, or raise max_tokens in decoder_conf"
            )


def require_current_left_out(experiment: Experiment) -> None:
    if (experiment.folder / LEFT_OUT_FILE).exists():
        ModelCheck(experiment).require()


@dataclass(frozen=True)
class ModelCheck(WholeResult):
    name, stage = "model_check", 4
    experiment: Experiment

    @cached_property
    def stamp(self) -> Stamp:
        workspace, sets = self.experiment.workspace, self.experiment.recorded_sets
        lengths = [clip.samples for name in sets for clip in workspace.recorded(name).clips.values()]
        usual = ("decoder", "bart"), ("fusion", None)  # the paper's choices are left out of the key
        architecture = dict(item for item in asdict(workspace.architecture).items() if item not in usual)
        value = digest(architecture, encoder_id(workspace.encoder.card), [max(lengths), min(lengths)], self._captions())
        dumps = map(workspace.recorded, sorted(workspace.bad_shares))
        tolerant = [(d.max_bad_share, d.problems, [clip.samples for clip in d.clips.values()]) for d in dumps]
        if self.experiment.pretrain.extracted:
            value = digest(value, [(c.id, c.digest) for name in sets for c in workspace.recorded(name).clips.values()])
        return Stamp(self.experiment.folder, self.name, digest(value, tolerant), (), (LEFT_OUT_FILE,))

    def write(self, device: str) -> None:
        experiment, workspace = self.experiment, self.experiment.workspace
        for name, captions in self._captions().items():
            check_captions(experiment, name, ((key, text) for key, texts in captions.items() for text in texts))
        config, encoder = experiment.phases[0].config, workspace.encoder.card
        is_chosen = any("checkpoint" in stream.encoder_conf for stream in config.streams)
        if encoder.untrained and config.freeze_encoder and not is_chosen:
            logger.warning(
                "The encoder %r has parameters that are drawn at random, and it is frozen, so they are never trained. "
                "Load its weights in its constructor, or set freeze_encoder: false with --feats_type raw",
                config.encoder,
            )

        misfit = self._fit_test(device)
        if config.extracted:
            self._check_feature_shapes(misfit)
        strict = [name for name in experiment.recorded_sets if name not in workspace.bad_shares]
        clips = sorted((c for name in strict for c in workspace.recorded(name).clips.values()), key=lambda c: c.samples)
        for clip in clips[-1], clips[0]:  # a mix-up is as long as its longer clip, so these cover the mix-ups too
            if cause := misfit(clip):
                raise AacError(_described(clip, cause))
        left_out = {
            name: self._unusable_clips(name, clips[0], clips[-1], misfit) for name in sorted(workspace.bad_shares)
        }
        write_left_out(path := self.folder / LEFT_OUT_FILE, left_out)
        for name, count in ((name, len(causes)) for name, causes in left_out.items() if causes):
            logger.warning("%d clips of %s cannot be used, and are left out. %s lists them", count, name, path)

    def _check_feature_shapes(self, misfit: Callable[[Audio], str]) -> None:
        """Unlike an encoder's output, a user's matrices may differ between sets, or not fill their last step."""
        workspace = self.experiment.workspace
        card = workspace.encoder.card
        for name in self.experiment.recorded_sets:
            clips = list(workspace.recorded(name).clips.values())
            for clip in clips[0], *(clip for clip in clips if clip.samples % card.bands):
                if clip.samples % card.bands or clip.read().shape[1] != card.output_size:
                    raise AacError(f"data/{name}: {_described(clip, misfit(clip))}")

    def _unusable_clips(self, name: str, short: Audio, long: Audio, misfit: Callable[[Audio], str]) -> dict[str, str]:
        """`short` and `long` fit. Beyond each, bisection finds the first clip that does not."""
        dump = self.experiment.workspace.recorded(name)
        clips, causes = sorted(dump.clips.values(), key=lambda clip: clip.samples), dump.problems
        longer = [clip for clip in clips if clip.samples > long.samples]
        shorter = [clip for clip in reversed(clips) if clip.samples < short.samples]
        for beyond in longer, shorter:
            if beyond and misfit(beyond[-1]):
                first = bisect.bisect_left(beyond, True, key=lambda clip: bool(misfit(clip)))
                cause = misfit(beyond[first]).partition(":")[0]
                causes |= {clip.id: _described(clip, cause) for clip in beyond[first:]}
        require_few_bad(name, list(causes.values()), len(dump.items), dump.max_bad_share)
        return causes

    def _fit_test(self, device: str) -> Callable[[Audio], str]:
        """A function that sends a clip through the whole model, and says why it does not fit, if it does not."""
        import torch

        from espnet2_aac.encoders.base import extract_features, pad
        from espnet2_aac.model.caption_model import CaptionModel

        workspace = self.experiment.workspace
        encoder = workspace.encoder.load(device)
        model = CaptionModel(workspace.untrained_architecture).to(device).eval()
        text = pad([torch.tensor(workspace.tokenizer.load().encode("a"), device=device)])
        max_seconds = model.conf.max_tokens / workspace.encoder.card.tokens_per_second

        @cache
        @torch.no_grad()
        def misfit(clip: Audio) -> str:
            if clip.sample_rate != NO_AUDIO and clip.samples / clip.sample_rate > _SURELY_TOO_LONG * max_seconds + 1:
                way_out = "Cut the clip, or train with a higher max_steps or downsample_stride in model_conf"
                return f"too long: the model takes about {max_seconds:.1f} s. {way_out}"
            wave = torch.from_numpy(clip.read()).to(device)
            try:
                encoded = model.encode(*pad(extract_features(encoder, [wave])))
                model.decoder.teacher_force(encoded.memory, encoded.lengths, *text)
            except AacError as error:
                return str(error)
            return ""

        return misfit

    def _captions(self) -> dict[str, dict[str, tuple[str, ...]]]:
        sets = [*self.experiment.training_sets, self.experiment.valid_set]
        return {name: self.experiment.workspace.captions(name) for name in sets}


def _described(clip: Audio, cause: str) -> str:
    return f"clip {clip.id} ({clip.path}, {clip.length}): {cause}"
