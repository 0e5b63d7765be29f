"""One run of the LLM generator, from a data directory to a file of mix-ups."""

import itertools
import logging
from pathlib import Path

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.datadir import read_data_dir
from espnet2_aac.fluency import FluencyDetector
from espnet2_aac.mixup.chat import Chat
from espnet2_aac.mixup.journal import Journal
from espnet2_aac.mixup.llm import Generator, estimate, settings_key, unasked_pairs
from espnet2_aac.mixup.pairs import Pairs
from espnet2_aac.mixup.prompt import fill_prompt
from espnet2_aac.settings.mixups import LlmSettings

logger = logging.getLogger(__name__)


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
