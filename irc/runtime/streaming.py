"""Overlapping work on a stream, with the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(
    work: Callable[[Item, threading.Event], Result], items: Iterator[Item], width: int
) -> Iterator[Result]:
    """`work` on each item, `width` at a time. Its event is set once nobody waits for the result.

    The items are drawn in the caller's thread, and only as there is room. An error, from `items`
    too, comes after the results before it.
    """
    pending: deque[Future[Result]] = deque()
    abandoned = threading.Event()
    workers = ThreadPoolExecutor(width, "irc-stream")
    failure = None
    try:
        while True:
            try:
                pending.append(workers.submit(work, next(items), abandoned))
            except StopIteration:
                break
            except Exception as raised:
                failure = raised
                break
            while pending and (len(pending) > width or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
    finally:
        abandoned.set()
        # Not awaited: the collector may run this anywhere, in a worker too.
        workers.shutdown(wait=False, cancel_futures=True)
