"""Captions of the validation set after an epoch: a few for TensorBoard, or all for CIDEr-D."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from espnet2_aac.scoring.cider import CiderD
from espnet2_aac.train.examples import Example
from espnet2_aac.train.preprocess import Batch

_SHOWN_CLIPS = 4


@dataclass
class ValidationCaptions:
    """Of one epoch. Each rank captions its own batches."""

    examples: Sequence[Example]
    caption: Callable[[Tensor, Tensor], list[str]]  # of a batch's `speech` and `speech_lengths`
    found: dict[str, str] = field(default_factory=dict)  # by id

    def passing(self, batches: Iterable[Batch], every_clip: bool) -> Iterator[Batch]:
        """The `batches`, captioned as they pass, so that they are read once."""
        for ids, batch in batches:
            if count := len(ids) if every_clip else min(len(ids), _SHOWN_CLIPS - len(self.found)):
                captions = self.caption(batch["speech"][:count], batch["speech_lengths"][:count])
                self.found.update(zip(ids[:count], captions, strict=True))
            yield ids, batch

    def cider_d(self, distributed: bool) -> float:
        """Of the whole set, whose n-gram weights no batch or rank could know. Every rank must call it."""
        found = self.found
        if distributed:
            shares: list[dict[str, str]] = [{}] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(shares, found)
            found = {key: caption for share in shares for key, caption in share.items()}
        cider = CiderD([example.captions for example in self.examples])
        return sum(cider.scores([found[e.id]], e.captions)[0] for e in self.examples) / len(self.examples)

    def markdown(self) -> str:
        """The same clips in every epoch."""
        shown = [example for example in self.examples if example.id in self.found][:_SHOWN_CLIPS]
        rows = [("Clip", "Caption", "A reference"), ("---",) * 3]
        rows += [(example.id, self.found[example.id], example.captions[0]) for example in shown]
        return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
