"""A pretrained causal language model as the decoder. It reads the projected audio, then a prompt, then the caption."""

import inspect
import logging
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from espnet2_aac.config import Conf
from espnet2_aac.config.model import Vocabulary
from espnet2_aac.errors import AacError, first_line, listing
from espnet2_aac.model.decoder import Decoder, Encoded, Stepper, length_mask
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset, load_tokenizer, revision_of

logger = logging.getLogger(__name__)

_WIDE_WINDOW = 1024  # positions, more than audio, prompt and caption take


class LanguageModel(Decoder):
    """Its frozen weights are in no `state_dict`: they are loaded from `pretrained` at `revision` each time."""

    def __init__(
        self,
        width: int,
        vocabulary: Vocabulary,
        pretrained: str,
        revision: str | None = None,
        prompt: str = "Describe the audio you hear.\n",
        stack: PositiveInt = 5,
        projector_size: PositiveInt = 2048,
        train: Literal["lora", "all", "none"] = "lora",
        lora_conf: dict[str, Any] | None = None,
        bf16: bool = False,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__(width, vocabulary)
        if bf16 and train == "all":
            raise AacError("decoder_conf: bf16 is for frozen weights. With 'train: all', set use_amp instead")
        folder = fetch(pretrained, hub_layouts.text_model, revision=revision)
        base, tokenizer = _load(folder, pretrained, bf16), load_tokenizer(folder, pretrained)
        if not (words := tokenizer.encode(prompt, add_special_tokens=False)):
            raise AacError("decoder_conf: the prompt is empty")
        opening = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self.opening = nn.Buffer(torch.tensor(opening, dtype=torch.long), persistent=False)
        self.prompt = nn.Buffer(torch.tensor(words), persistent=False)
        arguments = inspect.signature(base.forward).parameters
        self._stack, self._takes_positions = stack, "position_ids" in arguments
        self._limit = getattr(base.config, "max_position_embeddings", None)
        self._shares_prefix = self._takes_positions and "cache" in arguments and _takes_any_mask(base)
        if not self._shares_prefix:
            logger.warning("%s cannot share the audio between a clip's candidates, so it decodes slowly", pretrained)
        size = base.get_input_embeddings().embedding_dim
        self.projector = nn.Sequential(
            nn.Linear(stack * width, projector_size), nn.ReLU(), nn.Linear(projector_size, size)
        )
        base.requires_grad_(train == "all")
        if gradient_checkpointing:
            base.activation_checkpointing_enable({"use_reentrant": False})
        self.base = _with_lora(base, lora_conf or {}) if train == "lora" else base
        _keep_frozen_out_of_state(self.base)

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        return [hub_asset(conf["pretrained"], hub_layouts.text_model, revision=conf["revision"])]

    @staticmethod
    def portable_conf(conf: Conf) -> Conf:
        revision = revision_of(conf["pretrained"], hub_layouts.text_model, conf.get("revision"))
        return conf | {"revision": revision}

    def forward(self, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        prefix, real = self.prefix(memory, memory_lengths)
        inputs = torch.cat([prefix, self.embed(tokens, from_start=True)], dim=1)
        real = F.pad(real, (0, tokens.size(1)), value=True)
        return self.run(inputs, real.long(), _positions(real), tokens.size(1), use_cache=False)

    def _logits_at(self, wanted: Tensor, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        """With no padding: several captions and their audio lie end to end in a row, and each sees only its own."""
        if not self._shares_prefix:
            return super()._logits_at(wanted, memory, memory_lengths, tokens)
        prefix, real = self.prefix(memory, memory_lengths)
        inputs = torch.cat([prefix, self.embed(tokens, from_start=True)], dim=1)
        padded = inputs, torch.cat([real, wanted], dim=1), F.pad(wanted, (prefix.size(1), 0))
        together, logits = max(1, min(self._limit or _WIDE_WINDOW, _WIDE_WINDOW) // inputs.size(1)), []
        for own, real, kept in zip(*(part.split(together) for part in padded), strict=True):
            places = real.nonzero(as_tuple=True)
            mask = _additive((places[0][:, None] == places[0]).tril()[None], own.dtype)
            row, positions, kept = (part[places][None] for part in (own, _positions(real), kept))
            logits.append(self.run(row, mask, positions, kept, use_cache=False))
        return torch.cat(logits)

    def start(self, encoded: Encoded) -> Stepper:
        return _TreeStepper(self, encoded) if self._shares_prefix else super().start(encoded)

    def prefix(self, memory: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """All before the prompt's last token, padded on the left: vectors (B, P, size), and True where real."""
        memory = F.pad(
            memory * length_mask(lengths, memory.size(1))[..., None], (0, 0, 0, -memory.size(1) % self._stack)
        )
        audio, embed = self.projector(memory.reshape(len(memory), -1, self._stack * memory.size(2))), self._embedding
        opening, prompt = (embed(ids).expand(len(audio), -1, -1) for ids in (self.opening, self.prompt[:-1]))
        heard = torch.cat([opening, audio.to(prompt.dtype)], dim=1)
        padding = audio.size(1) - (lengths + self._stack - 1) // self._stack
        sources = torch.arange(heard.size(1), device=heard.device) - padding[:, None]
        heard = heard.gather(1, sources.clamp(min=0)[..., None].expand_as(heard))
        return torch.cat([heard, prompt], dim=1), F.pad(sources >= 0, (0, prompt.size(1)), value=True)

    def embed(self, tokens: Tensor, from_start: bool) -> Tensor:
        """The prompt's last token stands in for the start token, which is EOS and so would tell the model to forget."""
        if from_start:
            first = torch.where(tokens[:, :1] == self.vocabulary.eos_id, self.prompt[-1], tokens[:, :1])
            tokens = torch.cat([first, tokens[:, 1:]], dim=1)
        return self._embedding(tokens)

    def run(self, inputs: Tensor, mask: Tensor, positions: Tensor, wanted: int | Tensor, **options: Any) -> Tensor:
        """Logits (B, wanted, vocabulary) at the last positions, or (N, vocabulary) where `wanted` (B, P) is True."""
        if self._limit and inputs.size(1) > self._limit:
            raise AacError(f"audio, prompt and caption take {inputs.size(1)} of {self._limit} positions; raise stack")
        options |= {"position_ids": positions} if self._takes_positions else {}
        logits = self.base(inputs_embeds=inputs, attention_mask=mask, logits_to_keep=wanted, **options).logits
        logits = logits[:, -wanted:] if isinstance(wanted, int) else logits
        return logits[..., : self.vocabulary.size].float()  # an embedding may have rows to spare

    @property
    def _embedding(self) -> nn.Module:
        return self.base.get_input_embeddings()


class _TreeStepper(Stepper):
    """A clip is one row of the model's own cache, which only grows: its audio, then every token of every prefix.

    The mask lets a new token see the audio and its own ancestors. So nothing is copied when prefixes branch or end.
    """

    def __init__(self, decoder: LanguageModel, encoded: Encoded) -> None:
        super().__init__(encoded, decoder.vocabulary.eos_id)
        self._decoder, self._cache = decoder, DynamicCache()
        prefix, self._sees = decoder.prefix(encoded.memory, encoded.lengths)  # (R, cached), what each prefix sees
        self._lengths = self._sees.sum(dim=1)
        decoder.run(prefix, self._sees.long(), _positions(self._sees), 1, cache=self._cache, use_cache=True)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        self._sees = self._sees[parents.to(self._sees.device)]
        super().extend(parents, tokens)

    def log_probs(self) -> Tensor:
        slots = torch.arange(len(self.clips)) - torch.searchsorted(self.clips, self.clips)
        shape, step = (len(self._lengths), int(slots.max()) + 1), self.tokens.size(1) - 1
        places = tuple(torch.stack([self.clips, slots]).to(self.tokens.device))
        newest = self._decoder.embed(self.tokens[:, -1:], from_start=step == 0)[:, 0]
        inputs = newest.new_zeros(*shape, newest.size(1)).index_put_(places, newest)
        itself = torch.eye(shape[1], dtype=torch.bool, device=inputs.device).expand(shape[0], -1, -1)
        past = self._sees.new_zeros(*shape, self._sees.size(1)).index_put_(places, self._sees)
        sees = torch.cat([past, itself], dim=2)
        self._sees = sees[places]
        wanted = sees.new_zeros(shape).index_put_(places, sees.new_ones(()))
        positions = (self._lengths + step)[:, None].expand(shape)
        options = {"cache": self._cache, "use_cache": True}
        return self._decoder.run(inputs, _additive(sees, inputs.dtype), positions, wanted, **options).log_softmax(dim=1)


def _additive(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """(B, queries, keys), True where one sees the other, as a mask that transformers takes as it is."""
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)[:, None]


def _positions(real: Tensor) -> Tensor:
    return (real.cumsum(dim=1) - 1).clamp(min=0)


def _takes_any_mask(base: Any) -> bool:
    """False for a recurrent state, for ALiBi, and for a window of attention that a long caption could leave."""
    kinds = set(getattr(base.config, "layer_types", None) or ())
    window = getattr(base.config, "sliding_window", None) or _WIDE_WINDOW
    return base.is_backend_compatible() and kinds <= {"full_attention", "sliding_attention"} and window >= _WIDE_WINDOW


def _load(folder: object, name: str, bf16: bool) -> Any:
    options = {"dtype": torch.bfloat16 if bf16 else torch.float32, "trust_remote_code": False}
    try:
        if torch.get_default_device().type == "meta":  # only its sizes are asked for
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **options)
        base, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise AacError(f"{name}: not a causal language model of transformers ({first_line(error)})") from error
    if report["missing_keys"]:
        raise AacError(f"{name}: its weights lack {listing(sorted(report['missing_keys']), 3)}")
    return base


def _with_lora(base: Any, conf: Conf) -> Any:
    """By default on the layers that peft chooses for the architecture, which mostly are the queries and values."""
    from peft import LoraConfig, get_peft_model

    transposed = {"fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in base.modules())}  # GPT-2's
    settings: Conf = {"r": 8, "lora_alpha": 32} | transposed | conf
    try:
        return get_peft_model(base, LoraConfig(**settings)).get_base_model()
    except (TypeError, ValueError) as error:
        raise AacError(f"decoder_conf: lora_conf: {first_line(error)}") from error


def _keep_frozen_out_of_state(base: nn.Module) -> None:
    trained = {name for name, parameter in base.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    left_out = base.state_dict().keys() - trained

    def on_save(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        for name in left_out:
            del state[prefix + name]

    def on_load(_: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [key for key in keys.missing_keys if key.partition("base.")[2] not in left_out]

    base.register_state_dict_post_hook(on_save)
    base.register_load_state_dict_post_hook(on_load)
