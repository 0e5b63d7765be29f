"""espnet2-aac: automated audio captioning."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

_COMMANDS = {
    "caption": ("caption:main", "caption audio files"),
    "search": ("search:main", "rank audio files by a description"),
    "demo": ("demo:main", "serve a web page that captions audio"),
    "score": ("scores:score_command", "score a CSV of captions, or compare two"),
    "compare": ("scores:compare_command", "set experiments side by side, over their seeds"),
    "report": ("scores:report_command", "write a page for error analysis, of one system or two"),
    "prepare": ("prepare:main", "turn a corpus into Kaldi data directories"),
    "generate-mixups": ("generate_mixups:main", "ask an LLM for mix-up captions"),
    "check-encoder": ("check:check_encoder_command", "test an audio encoder against the contract"),
    "check-decoder": ("check:check_decoder_command", "test a decoder, and its stepper against its teacher forcing"),
    "install-metrics": ("scores:install_metrics_command", "install the Java tools and models that some metrics need"),
}


def main(words: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    parser = argparse.ArgumentParser(prog="espnet2-aac", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, purpose) in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    name = parser.parse_args(words[:1]).command
    pkgutil.resolve_name(f"espnet2_aac.bin.{_COMMANDS[name][0]}")(words[1:])


if __name__ == "__main__":
    main()
