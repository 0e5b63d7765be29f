"""The windows of many recordings, captioned in batches while they are read."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

from espnet2_aac.audio.windows import Window, check_window
from espnet2_aac.errors import AacError
from espnet2_aac.inference.captioner import Caption, Captioner

type Captioned = tuple[Window, list[Caption]]  # the candidates are best first
type _Step[T] = tuple[int, T | AacError | None]  # of the recording with this number; None is its end


def window_length(captioner: Captioner, seconds: float | None) -> float:
    """`seconds`, if the model can take so much. By default, all that it can."""
    if seconds is None:
        return captioner.max_seconds
    check_window(seconds)
    if seconds > captioner.max_seconds:
        raise AacError(f"a window of {seconds:g} s is over this model's limit of {captioner.max_seconds:g} s")
    return seconds


def caption_each(captioner: Captioner, recordings: Iterable[Iterable[Window]]) -> Iterator[Iterator[Captioned]]:
    """An iterator for each recording, to be used in turn. One that fails raises there, and the others go on."""
    batches = _ahead(_batches(_read(recordings), captioner._windows_at_once, captioner._batch_size))
    steps = (step for batch in batches for step in _captioned(captioner, batch))
    for _, own in itertools.groupby(steps, itemgetter(0)):
        yield _until_the_end(own)


def _read(recordings: Iterable[Iterable[Window]]) -> Iterator[_Step[Window]]:
    for number, windows in enumerate(recordings):
        try:
            yield from ((number, window) for window in windows)
            yield number, None
        except AacError as error:
            yield number, error


def _batches(steps: Iterable[_Step[Window]], size: int, of_one: int) -> Iterator[list[_Step[Window]]]:
    """Each with `size` windows, or with `of_one` from one recording, which are of like length as they come.

    No step is held back that need not wait for a window.
    """
    batch, windows = [], Counter[int]()
    for number, item in steps:
        batch.append((number, item))
        windows[number] += isinstance(item, Window)
        if windows.total() in (0, size) or windows[number] == of_one:
            yield batch
            batch, windows = [], Counter()
    yield batch


def _ahead[T](items: Iterator[T]) -> Iterator[T]:
    """The next is read while this one is used."""
    item = next(items, None)
    with ThreadPoolExecutor(1) as reader:
        while item is not None:
            following = reader.submit(lambda: next(items, None))
            yield item
            item = following.result()


def _captioned(captioner: Captioner, steps: Sequence[_Step[Window]]) -> list[_Step[Captioned]]:
    windows: list[Any] = [item for _, item in steps if isinstance(item, Window)]
    try:
        found = iter(captioner._caption_windows(windows))
    except AacError as error:
        if len(steps) == 1:
            return [(steps[0][0], error)]
        return [result for step in steps for result in _captioned(captioner, [step])]  # to find whose fault it is
    return [(number, (item, next(found)) if isinstance(item, Window) else item) for number, item in steps]


def _until_the_end(steps: Iterable[_Step[Captioned]]) -> Iterator[Captioned]:
    for _, item in steps:
        if isinstance(item, AacError):
            raise item
        if item is None:
            return
        yield item
