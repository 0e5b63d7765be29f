"""The learning rate over a run, as a share of its peak."""


def usable_warmup(warmup: int, total: int) -> int:
    """A run too short for its warm-up warms up for half its length, and states that as a departure."""
    return warmup if warmup < total else total // 2


def learning_rate_factor(done: int, warmup: int, total: int) -> float:
    """For the update that follows `done` others. It is 0 once all `total` are done."""
    warmup = usable_warmup(warmup, total)
    return done / warmup if done < warmup else max(0, total - done) / (total - warmup)
