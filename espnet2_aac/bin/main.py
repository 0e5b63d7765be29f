"""espnet2-aac: automated audio captioning."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "caption": "caption audio files",
    "search": "rank audio files by a description",
    "demo": "serve a web page that captions audio",
    "score": "score a CSV of captions, or compare two",
    "compare": "set experiments side by side, over their seeds",
    "report": "write a page for error analysis, of one system or two",
    "prepare": "turn a corpus into Kaldi data directories",
    "generate-mixups": "ask an LLM for mix-up captions",
    "check-encoder": "test an audio encoder against the contract",
    "check-decoder": "test a decoder, and its stepper against its teacher forcing",
    "install-metrics": "install the Java tools and models that some metrics need",
}


def main(words: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    parser = argparse.ArgumentParser(prog="espnet2-aac", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    name = parser.parse_args(words[:1]).command
    import_module(f"espnet2_aac.bin.{name.replace('-', '_')}").main(words[1:])


if __name__ == "__main__":
    main()
