"""Ask an LLM for mix-up captions of a training set. OPENAI_API_KEY and OPENAI_BASE_URL name the server."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config.inference import FLUENCY_DETECTOR
from espnet2_aac.config.validation import build
from espnet2_aac.mixup.prompt import LlmSettings

_LLM_OPTIONS = {
    "prompt": (str, "the captions follow it, or replace {caption1} and {caption2} (default: the paper's)"),
    "temperature": (float, "by default none is sent, as reasoning models need"),
    "max_tokens": (int, "of a reply, thinking included (default: %(default)s)"),
    "concurrency": (int, "requests at a time (default: %(default)s)"),
    "max_rejected_share": (float, "stop once more replies than this are rejected (default: %(default)s)"),
    "timeout": (float, "seconds for one request (default: %(default)s)"),
    "patience": (float, "seconds to wait out a failing server (default: %(default)s)"),
}


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("generate-mixups", __doc__)
    parser.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="of the training clips")
    parser.add_argument("output", type=Path, metavar="OUT.jsonl", help="extended if it exists")
    parser.add_argument("--model", required=True, metavar="NAME", help="as the server knows it")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="accepted captions in all")
    parser.add_argument("--seed", type=int, default=0, help="of the pairs (default: 0)")
    parser.add_argument("--no-fluency", action="store_true", help="do without FENSE's detector")
    parser.add_argument("--dry-run", action="store_true", help="show the cost and a few prompts; send nothing")
    for name, (kind, purpose) in _LLM_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=getattr(LlmSettings, name), help=purpose)
    args = parser.parse_args(words)
    settings = build(
        LlmSettings, {field.name: getattr(args, field.name) for field in fields(LlmSettings)}, "the options"
    )

    from espnet2_aac.mixup.generate import generate_mixups, preview, summary

    run = args.data_dir, args.output, args.count, args.seed, settings
    print(
        preview(*run) if args.dry_run else summary(generate_mixups(*run, None if args.no_fluency else FLUENCY_DETECTOR))
    )


if __name__ == "__main__":
    main()
