"""Turn a corpus into Kaldi data directories."""

import logging
from argparse import SUPPRESS
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser

logger = logging.getLogger("espnet2_aac")


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("prepare", __doc__)
    corpora = parser.add_subparsers(dest="corpus", metavar="CORPUS", required=True)
    table = corpora.add_parser("table", help="any table of captions with a folder of audio")
    table.add_argument("table", type=Path, metavar="CSV", help="file_name, and caption or caption_1, caption_2, ...")
    table.add_argument("audio_dir", type=Path, metavar="AUDIO_DIR")
    folder = corpora.add_parser("audiofolder", help="Hugging Face's metadata.jsonl, with the audio below its folder")
    folder.add_argument("table", type=Path, metavar="JSONL", help="file_name, and caption, captions or text")
    for reader in table, folder:
        reader.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="the directory to write")
    for name in "clotho", "clotho_keywords", "audiocaps", "wavcaps", "macs", "esc10", "synth":
        corpus = corpora.add_parser(name, help=f"the sets {name.removeprefix('clotho_')}*")
        if name == "synth":
            corpus.add_argument("--scale", type=float, default=1.0, help="times the usual number of clips")
        else:
            corpus.add_argument("root", type=Path, metavar="ROOT", help="the corpus's folder")
        corpus.add_argument("data_root", type=Path, metavar="DATA_ROOT", help="where its directories go")
    keywords = corpora.choices["clotho_keywords"]
    keywords.add_argument("--embedder", default=SUPPRESS, help="of the keywords; by default all-MiniLM-L6-v2")
    keywords.add_argument("--shuffle", action="store_true", help="a control: give each clip another's keywords")
    wavcaps, macs = corpora.choices["wavcaps"], corpora.choices["macs"]
    wavcaps.add_argument("--max-seconds", type=float, default=SUPPRESS, help="leave out longer clips (default: 30)")
    for reader in wavcaps, macs, folder:
        reader.add_argument(
            "--held-out",
            type=Path,
            nargs="+",
            action="extend",
            default=[],
            required=reader is wavcaps,
            metavar="CSV",
            help="of validation and test sets, whose recordings are left out: Clotho's metadata, or AudioCaps' tables",
        )
    for reader in table, folder, wavcaps, macs, corpora.choices["audiocaps"]:
        reader.add_argument("--encoding", metavar="NAME", help="of a table that is not UTF-8, such as cp1252 or utf-16")
    arguments = vars(parser.parse_args(words))

    name = arguments.pop("corpus")
    for written, clips in getattr(import_module(f"espnet2_aac.corpora.{name}"), f"prepare_{name}")(**arguments).items():
        logger.info("%s: %d clips", written, clips)


if __name__ == "__main__":
    main()
