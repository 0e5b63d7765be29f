"""How time and memory grow with ten times the work: python -m test.benchmarks.scaling [stages] [llm] [caption]"""

import sys
import tempfile
import time
from pathlib import Path

import soundfile

from espnet2_aac.data.datadir import Clip, write_data_dir
from test.support import media, shell, tiny
from test.support.servers import ChatServer, serve

# A process's peak memory starts at its parent's, and ours has imported torch. So a small one stands between.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def cost(command, **env):
    """Seconds, and the peak megabytes of the largest process."""
    started = time.perf_counter()
    kibibytes = shell.run([sys.executable, "-c", PEAK_OF_CHILD, *map(str, command)], **env).stdout
    return time.perf_counter() - started, int(kibibytes) * 1024 / 1e6


def show(name, small, large):
    cells = [f"{a:.1f} to {b:.1f} {unit} | {b / a:.2f}×" for a, b, unit in zip(small, large, ("s", "MB"), strict=True)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def stages(root):
    """The synthetic recipe on a tiny model with features as wide as BEATs', from 225 to 2,250 clips."""
    wide = "--encoder_conf sizes.width=768 sizes.position_kernel=2 --max_epoch 1 --batch_size 16"
    options = {"aac_args": wide, "finetune_args": "--max_epoch 1", "num_threads": 2}
    for stage in range(1, 13):
        costs = [
            cost(
                shell.tiny_recipe(
                    root / str(n), root / str(n), **options, mixup_count=80 * n, stage=stage, stop_stage=stage
                ),
                SYNTH_SCALE=n / 2,
            )
            for n in (1, 10)
        ]
        show(f"Stage {stage}", *costs)


def llm(root):
    write_data_dir(
        root, [Clip(f"c{i}", root, f"{i}", tuple(f"sound {i} of kind {j}" for j in range(5))) for i in range(3839)]
    )
    with serve(server := ChatServer()) as address:

        def generate(count, concurrency):
            words = (
                root,
                root / f"{count}-{concurrency}.jsonl",
                "--model",
                "m",
                "--count",
                count,
                "--concurrency",
                concurrency,
            )
            return cost(["espnet2-aac", "generate-mixups", *words, "--no-fluency"], OPENAI_BASE_URL=f"{address}/v1")

        show("5,000 to 50,000 mix-ups", generate(5000, 32), generate(50_000, 32))
        server.default = lambda request: (time.sleep(0.2), server.good(request))[1]
        one, many = 100 / generate(100, 1)[0], 3200 / generate(3200, 32)[0]
        print(f"Replies after 200 ms: {one:.1f} a second alone, {many:.1f} with 32 at a time: {many / one:.1f}×")


def caption(root):
    model = tiny.ROOT / "test/samples/v1/exp/tiny/model.zip"
    for suffix in "wav", "mp3", "mp4":
        costs, path = [], root / f"long.{suffix}"
        for minutes in 6, 60:
            waves = (tiny.noise(60, 44100, minute) for minute in range(minutes))
            if suffix == "wav":
                with soundfile.SoundFile(path, "w", 44100, 1) as file:
                    for wave in waves:
                        file.write(wave)
            else:
                media.encode(path, waves, 44100)
            costs.append(cost(["espnet2-aac", "caption", "--model", model, "--allow-import", path]))
        show(f"Captioning 6 to 60 minutes of {suffix}", *costs)


if __name__ == "__main__":
    print("| Work | Time | Ratio | Peak memory | Ratio |\n|---|---|---|---|---|")
    for part in stages, llm, caption:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
