"""Asking an LLM for mix-up captions until enough are accepted.

One run of the LLM generator, from a data directory to a file of mix-ups.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, fields
from pathlib import Path

from espnet2_aac.cache.keys import digest
from espnet2_aac.data.datadir import read_data_dir
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, listing
from espnet2_aac.mixup.chat import Chat
from espnet2_aac.mixup.journal import Journal
from espnet2_aac.mixup.pairs import Pair, Pairs
from espnet2_aac.mixup.prompt import LlmSettings, fill_prompt
from espnet2_aac.mixup.replies import MAX_WORDS, Reply, judge_reply
from espnet2_aac.progress import progress
from espnet2_aac.text_models.fluency import FluencyDetector

logger = logging.getLogger(__name__)


_REPLIES_BEFORE_GIVING_UP = 40  # fewer would stop good runs by chance
_CHARACTERS_PER_TOKEN = 4
_CHAT_OVERHEAD_TOKENS = 8


def settings_key(settings: LlmSettings) -> str:
    """Replies with the same key count towards one rejected share."""
    return digest(settings.model, settings.prompt, settings.temperature, settings.max_tokens)


def unasked_pairs(pairs: Pairs, journal: Journal) -> Iterator[Pair]:
    asked = {record["id"] for record in journal.accepted + journal.rejected} | journal.unjudged.keys()
    return (pair for pair in pairs if pair.id not in asked)


def estimate(pairs: Pairs, journal: Journal, count: int, settings: LlmSettings) -> str:
    """What the rest of the run takes, in words."""
    requests = max(0, count - len(journal.accepted) - len(journal.unjudged))
    prompts = [fill_prompt(settings.prompt, pair.captions) for pair in itertools.islice(pairs, 200)]
    per_prompt = sum(map(len, prompts)) / len(prompts) / _CHARACTERS_PER_TOKEN + _CHAT_OVERHEAD_TOKENS
    return (
        f"{len(journal.accepted):,} of {count:,} mix-ups are there. The rest takes {requests:,} requests to "
        f"{settings.model}: about {round(requests * per_prompt):,} input and {requests * MAX_WORDS * 4 // 3:,} "
        "output tokens, plus rejected replies and any thinking."
    )


def summary(journal: Journal) -> str:
    reasons = Counter(record["reason"] for record in journal.rejected)
    usage = sum((Counter(record["usage"]) for record in journal.accepted + journal.rejected), Counter[str]())
    return (
        f"{len(journal.accepted):,} accepted, {reasons.total():,} rejected"
        + "".join(f"; {reason}: {count:,}" for reason, count in reasons.most_common())
        + f". Tokens used: {usage['prompt_tokens']:,} input, {usage['completion_tokens']:,} output."
    )


class Generator:
    """Never has more requests under way than captions are missing, so it ends on exactly `count`."""

    def __init__(
        self,
        journal: Journal,
        settings: LlmSettings,
        chat: Chat,
        is_fluent: Callable[[Sequence[str]], Sequence[bool]] | None,
    ) -> None:
        self._journal, self._settings, self._chat, self._is_fluent = journal, settings, chat, is_fluent
        self._key = settings_key(settings)
        self._accepted = sum(record["settings"] == self._key for record in journal.accepted)
        self._rejected = sum(record["settings"] == self._key for record in journal.rejected)

    def run(self, pairs: Pairs, count: int) -> None:
        journal, concurrency = self._journal, self._settings.concurrency
        self._judge(list(journal.unjudged.values()))
        unasked = unasked_pairs(pairs, journal)
        running: set[Future[Record]] = set()
        bar = progress(None, "mix-ups", total=count, initial=min(count, len(journal.accepted)))
        with bar, ThreadPoolExecutor(concurrency) as pool:
            try:
                while (missing := count - len(journal.accepted)) > 0:
                    self._check_rejected_share()
                    for pair in itertools.islice(unasked, min(missing, concurrency) - len(running)):
                        running.add(pool.submit(self._ask, pair))
                    if not running:
                        raise AacError(f"all {pairs.total:,} possible pairs were tried. {summary(journal)}")
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    self._judge([future.result() for future in done])
                    bar.update(len(journal.accepted) - bar.n)
            finally:
                self._chat.stop.set()  # requests under way are paid for: the pool waits for their replies

    def _ask(self, pair: Pair) -> Record:
        reply = self._chat.complete(fill_prompt(self._settings.prompt, pair.captions))
        record = {"id": pair.id, "clips": pair.clips, "sources": pair.captions, "settings": self._key}
        self._journal.arrived(record := record | asdict(reply))
        return record

    def _judge(self, records: list[Record]) -> None:
        verdicts = [
            judge_reply(
                Reply(**{field.name: record[field.name] for field in fields(Reply)}),
                record["sources"],
                self._settings.prompt,
            )
            for record in records
        ]
        usable = [caption for caption, reason in verdicts if reason is None]
        fluent = dict(zip(usable, self._is_fluent(usable), strict=True)) if self._is_fluent else {}
        for record, (caption, reason) in zip(records, verdicts, strict=True):
            reason = reason or (None if fluent.get(caption, True) else "disfluent")
            self._journal.judged(record | {"fluency_checked": caption in fluent}, caption, reason)
            self._accepted += reason is None
            self._rejected += reason is not None

    def _check_rejected_share(self) -> None:
        replies, limit = self._accepted + self._rejected, self._settings.max_rejected_share
        if replies >= _REPLIES_BEFORE_GIVING_UP and self._rejected > limit * replies:
            raise AacError(
                f"stopped, since {self._rejected} of {replies} replies were rejected, more than the share of "
                f"{limit:g} that is allowed. {summary(self._journal)} Read them in {self._journal.rejected_path}, "
                "then try a stronger --model, another --prompt, a higher --max-tokens if they are cut off, "
                "or a higher --max-rejected-share"
            )


def preview(data_dir: Path, output: Path, count: int, seed: int, settings: LlmSettings) -> str:
    """The cost of a run and its first prompts. Nothing is sent or written."""
    pairs, journal = _open(data_dir, output, count, seed)
    first = itertools.islice(unasked_pairs(pairs, journal), 3)
    prompts = [fill_prompt(settings.prompt, pair.captions) for pair in first]
    return "\n\n---\n".join([estimate(pairs, journal, count, settings), *prompts])


def generate_mixups(
    data_dir: Path, output: Path, count: int, seed: int, settings: LlmSettings, detector: str | None
) -> Journal:
    """Extend `output` to `count` accepted mix-ups. `detector` None leaves fluency unchecked."""
    pairs, journal = _open(data_dir, output, count, seed)
    logger.info(estimate(pairs, journal, count, settings))
    if any(record["settings"] != settings_key(settings) for record in journal.accepted):
        logger.warning("%s holds mix-ups from another model, prompt or setting; they are kept", output)
    if len(journal.accepted) < count:
        chat = Chat(settings)
        is_fluent = FluencyDetector(detector) if detector else None
        with journal:
            Generator(journal, settings, chat, is_fluent).run(pairs, count)
    return journal


def _open(data_dir: Path, output: Path, count: int, seed: int) -> tuple[Pairs, Journal]:
    clips = read_data_dir(data_dir)
    pairs, journal = Pairs(clips, seed), Journal(output)
    pairs.require(count, data_dir)
    used = {clip for record in journal.accepted for clip in record["clips"]}
    if unknown := sorted(used - {clip.id for clip in clips}):
        raise AacError(
            f"{output}: mixes clips that {data_dir} lacks ({listing(unknown, 3)}). "
            "Move it aside, or name another output file"
        )
    return pairs, journal
