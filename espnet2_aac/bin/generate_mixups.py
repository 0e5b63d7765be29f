"""Ask an LLM for mix-up captions of a training set. OPENAI_API_KEY and OPENAI_BASE_URL name the server."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config.inference import FLUENCY_DETECTOR
from espnet2_aac.config.validation import build
from espnet2_aac.mixup.prompt import LlmSettings

_LLM_OPTIONS = {
    "prompt": (str, "instruction for the LLM; the two captions follow it or replace {caption1} and {caption2}"),
    "temperature": (float, "sampling temperature; by default none is sent, since reasoning models refuse one"),
    "max_tokens": (int, "most tokens in one reply, thinking included (default: %(default)s)"),
    "concurrency": (int, "number of requests to send at a time (default: %(default)s)"),
    "max_rejected_share": (float, "stop once a larger share of the replies is rejected (default: %(default)s)"),
    "timeout": (float, "seconds to wait for one reply before asking again (default: %(default)s)"),
    "patience": (float, "seconds to keep trying a failing server before giving up (default: %(default)s)"),
}


@command()
def main(words: Sequence[str] | None = None) -> None:
    """Generate the mix-ups that the arguments ask for, or preview their cost."""
    parser = new_parser("generate-mixups", __doc__)
    parser.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="data directory of the clips to mix")
    parser.add_argument("output", type=Path, metavar="OUT.jsonl", help="file of mix-ups to write or extend")
    parser.add_argument("--model", required=True, metavar="NAME", help="name of the LLM on the server")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="number of mix-ups to end with")
    parser.add_argument("--seed", type=int, default=0, help="seed for drawing the pairs of clips (default: 0)")
    parser.add_argument("--no-fluency", action="store_true", help="do not check the replies' fluency")
    parser.add_argument("--dry-run", action="store_true", help="show the cost and a few prompts; send nothing")
    for name, (kind, purpose) in _LLM_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=getattr(LlmSettings, name), help=purpose)
    args = parser.parse_args(words)
    settings = build(LlmSettings, {name: getattr(args, name) for name in ("model", *_LLM_OPTIONS)}, "the options")

    from espnet2_aac.mixup.generate import generate_mixups, preview, summary

    run = args.data_dir, args.output, args.count, args.seed, settings
    if args.dry_run:
        print(preview(*run))
    else:
        print(summary(generate_mixups(*run, None if args.no_fluency else FLUENCY_DETECTOR)))
