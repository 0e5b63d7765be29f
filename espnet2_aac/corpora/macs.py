"""Prepares MACS (Martín-Morató and Mesaros, 2021): 10 s scenes of TAU Urban Acoustic Scenes 2019, with 2 to 5 captions.

They were recorded for that corpus and are on neither Freesound nor YouTube, so a held-out clip is known by its name.
"""

from collections.abc import Sequence
from pathlib import Path

import yaml

from espnet2_aac.corpora.held_out import file_origin, read_held_out
from espnet2_aac.corpora.table import entry, log_unlisted
from espnet2_aac.data.audio_files import audio_files
from espnet2_aac.data.captions import captions_in
from espnet2_aac.data.datadir import Clip, clip_id
from espnet2_aac.data.tables import ENCODING_ADVICE, read_text
from espnet2_aac.errors import AacError, closest


def prepare_macs(
    root: Path, data_root: Path, held_out: Sequence[Path] = (), encoding: str | None = None
) -> dict[str, int]:
    """Write the data directory `macs` in `data_root`, without the clips of the `held_out` tables.

    `root` has `MACS.yaml` and, anywhere below, the audio, which may lie among the rest of TAU's.

    Returns:
        The number of clips, under the directory's name.
    """
    table, unwanted = root / "MACS.yaml", read_held_out(held_out, encoding)
    try:
        # Every value stays text, so that a caption such as "no" is not taken for a boolean.
        content = yaml.load(read_text(table, encoding, ENCODING_ADVICE), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise AacError(f"{table}: not YAML: {' '.join(str(error).split())}") from error
    audio, clips = {path.stem: path for path in audio_files(root)}, []
    for number, record in enumerate(entry(content, "files", list, str(table)), 1):
        name = entry(record, "filename", str, where := f"{table}, entry {number}")
        sentences = [entry(note, "sentence", str, where) for note in entry(record, "annotations", list, where)]
        if not (captions := captions_in(sentences, where)):
            raise AacError(f"{where}: {name!r} has no caption")
        if (path := audio.get(Path(name).stem)) is None:
            raise AacError(f"{where}: no audio file {name!r} below {root}{closest(Path(name).stem, audio)}")
        clips.append((Clip(clip_id(name, "macs"), path, name, captions), [file_origin(name)]))
    listed = {clip.path for clip, _ in clips}
    log_unlisted(root, (path.name for path in audio.values() if path not in listed))
    return unwanted.write_the_rest(data_root / "macs", clips)
