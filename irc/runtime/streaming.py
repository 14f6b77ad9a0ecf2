"""Processes the items of a stream concurrently, and returns the results in order."""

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
    """Yield `work(item, event)` for each item in order, running up to `width` calls at once.

    The event is set when the caller stops iterating, so that `work` can give up early.

    Items are taken in the caller's thread, and only when there is room for them. An error from
    `work` or from `items` is raised after all the earlier results have been yielded.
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
        # Do not wait for the workers, because the garbage collector may run this code in one of
        # them.
        workers.shutdown(wait=False, cancel_futures=True)
