"""The test that every decoder must pass. Users can run it on theirs."""

import torch
from torch import Tensor

from espnet2_aac.config import Conf
from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import build_decoder
from espnet2_aac.model.decoder import Decoder
from espnet2_aac.model.layers import Encoded
from espnet2_aac.settings.model import Vocabulary

_VOCABULARY = Vocabulary(size=40, eos_id=2, pad_id=1)
_STEPS = 8
_TOLERANCE = 1e-4


@torch.no_grad()
def check_decoder(name: str, conf: Conf | None = None, width: int = 192) -> None:
    """Raise `AacError` unless the decoder ignores padding and later tokens, and its stepper equals its `forward`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        decoder = build_decoder(name, conf or {}, width, _VOCABULARY).eval()
        for parameter in decoder.parameters():  # so that a part which starts at zero, as adapters do, has an effect
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        if broken := first_flaw(decoder, Encoded(torch.randn(3, 9, width), torch.tensor([9, 4, 6]), None)):
            raise AacError(f"the decoder {name!r} breaks the contract: {broken}")


def first_flaw(decoder: Decoder, encoded: Encoded) -> str | None:
    """`encoded` holds several clips, of which the second is padded."""

    def log_probs(clips: Tensor, tokens: Tensor) -> Tensor:
        return decoder(encoded.memory[clips], encoded.lengths[clips], tokens).log_softmax(dim=-1)

    clips, size = torch.arange(len(encoded.memory)), decoder.vocabulary.size
    tokens = torch.randint(size, (len(clips), _STEPS)).to(encoded.memory.device)
    whole, expected = log_probs(clips, tokens), (*tokens.shape, size)
    if whole.shape != expected:
        return f"its logits are {tuple(whole.shape)}, not {expected}"
    alone = decoder(encoded.memory[1:2, : encoded.lengths[1]], encoded.lengths[1:2], tokens[1:2])
    for broken, ours, theirs in (
        ("it is random in evaluation mode, or not finite", whole, log_probs(clips, tokens)),
        ("a token's logits depend on later tokens", whole[:, :3], log_probs(clips, tokens[:, :3])),
        ("a clip's logits depend on its padding", whole[1:2], alone.log_softmax(dim=-1)),
    ):
        if not torch.allclose(ours, theirs, atol=_TOLERANCE, rtol=0):
            return broken

    stepper = decoder.start(encoded)
    for step in range(_STEPS):
        ours, theirs = stepper.log_probs(), log_probs(stepper.clips, stepper.tokens)[:, -1]
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=_TOLERANCE, rtol=0):
            return f"at token {step + 1}, its stepper differs from its teacher forcing"
        # Prefixes branch, end, and change places within their clip.
        parents = torch.randint(len(ours), (2 * len(clips) + step % 3,))
        stepper.extend(parents[stepper.clips[parents].argsort()], torch.randint(size, parents.shape))
    return None
