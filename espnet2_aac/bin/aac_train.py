"""Train a captioning model, with ESPnet's options. Stages 8 and 9 run this."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command


@command()
def main(words: Sequence[str] | None = None) -> None:
    from espnet2_aac.tasks.aac import AACTask

    AACTask.main(cmd=words)


if __name__ == "__main__":
    main()
