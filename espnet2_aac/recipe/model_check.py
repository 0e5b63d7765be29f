"""Before any dump: do the extreme clips and captions fit the model?"""

from collections.abc import Iterable
from dataclasses import dataclass

from espnet2_aac.errors import AacError
from espnet2_aac.features.audio import Audio
from espnet2_aac.fileio.datadir import read_captions
from espnet2_aac.fileio.fingerprint import Fingerprint, digest
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.step import Fingerprinted


def check_captions(experiment: Experiment, set_name: str, captions: Iterable[tuple[str, str]]) -> None:
    """Raise if a clip's caption has more tokens than the decoder has positions."""
    tokenizer, limit = experiment.workspace.pretrained.load_tokenizer(), experiment.pretrain.max_caption_tokens
    for key, text in captions:
        if (tokens := len(tokenizer.encode(text))) > limit:
            raise AacError(
                f"data/{set_name}: a caption of {key} has {tokens} tokens, and the decoder takes {limit}. "
                "Shorten it, or raise max_tokens in decoder_conf"
            )


@dataclass(frozen=True)
class ModelCheck(Fingerprinted):
    experiment: Experiment
    device: str = "cpu"

    def fingerprints(self) -> dict[str, Fingerprint]:
        if not self.experiment.trains:
            return {}
        pretrained = self.experiment.workspace.pretrained
        extremes = [clip.samples for clip in self._extremes()]
        value = digest(pretrained.architecture, pretrained.encoder_id, extremes, self._captions())
        return {"": Fingerprint(self.experiment.folder, "model_check", value)}

    def make(self, part: str) -> None:
        import torch

        from espnet2_aac.encoders.base import pad
        from espnet2_aac.features.encoder_features import encode_clips
        from espnet2_aac.model.caption_model import CaptionModel

        for name, captions in self._captions().items():
            check_captions(self.experiment, name, ((key, text) for key, texts in captions.items() for text in texts))
        pretrained = self.experiment.workspace.pretrained
        encoder, model = pretrained.load_encoder(self.device), CaptionModel(pretrained.architecture)
        model.to(self.device).eval()
        text = pad([torch.tensor(pretrained.load_tokenizer().encode("a"), device=self.device)])
        for clip in self._extremes():
            try:
                features = torch.from_numpy(next(encode_clips(encoder, [clip], self.device))).to(self.device)
                with torch.no_grad():
                    encoded = model.encode(*pad([features]))
                    model.decoder.teacher_force(encoded.memory, encoded.lengths, *text)
            except AacError as error:
                seconds = clip.samples / encoder.sample_rate
                raise AacError(f"clip {clip.id} ({clip.path}, {seconds:.1f} s): {error}") from error

    def _extremes(self) -> list[Audio]:
        """A mix-up is as long as its longer clip, so these cover the mix-ups too."""
        clips = [
            c for name in self.experiment.recorded_sets for c in self.experiment.workspace.audio(name).clips.values()
        ]
        return [choose(clips, key=lambda clip: clip.samples) for choose in (max, min)]

    def _captions(self) -> dict[str, dict[str, list[str]]]:
        sets = [*self.experiment.training_sets, self.experiment.valid_set]
        return {name: read_captions(self.experiment.workspace.data(name)) for name in sets}
