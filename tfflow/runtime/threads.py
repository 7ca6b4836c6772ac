"""Work on background threads, at most a few items away from the caller so that memory use is constant."""

import collections
import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREAD_COUNT = 8  # Each thread holds entire frames in memory.

# The size of thread pools that process several frame pairs at once.
THREAD_COUNT = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
_PIPELINE_THREAD_COUNT = min(THREAD_COUNT, 4)

INTRA_OP_THREADS_VARIABLE = "TF_NUM_INTRAOP_THREADS"  # The number of threads among which TensorFlow splits an op.


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yields `items`, and produces each while the caller processes the previous one. No item may be None."""
    iterator = iter(items)

    def read_next_item() -> T | None:
        return next(iterator, None)

    with ThreadPoolExecutor(max_workers=1) as executor:
        pending_item = executor.submit(read_next_item)
        while (item := pending_item.result()) is not None:
            pending_item = executor.submit(read_next_item)
            yield item


def map_concurrently[T, Result](
    function: Callable[[T], Result], items: Iterable[T], *, is_concurrent_fn: Callable[[T], bool]
) -> Generator[Result]:
    """Yields `function(item)` for each of `items`, in order.

    Args:
        function: A thread-safe function.
        items: The arguments. An exception of their iterator follows the results of the items before it.
        is_concurrent_fn: Selects the items that run on up to four background threads, with one more item queued. Any
            other item runs alone in the calling thread, and its result is yielded before the next item is read.

    Yields:
        The results.
    """
    pending: collections.deque[Future[Result]] = collections.deque()

    def wait_for_results(*, max_pending_count: int) -> Iterator[Result]:
        while len(pending) > max_pending_count:
            yield pending.popleft().result()

    iterator = iter(items)
    executor = ThreadPoolExecutor(_PIPELINE_THREAD_COUNT)
    try:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception:
                yield from wait_for_results(max_pending_count=0)
                raise
            if is_concurrent_fn(item):
                pending.append(executor.submit(function, item))
                yield from wait_for_results(max_pending_count=_PIPELINE_THREAD_COUNT)
            else:
                yield from wait_for_results(max_pending_count=0)
                yield function(item)
        yield from wait_for_results(max_pending_count=0)
    finally:
        executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def open_background_writer() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yields a function that submits a job to a background thread.

    Each submission waits for the previous job and raises its exception. Leaving the context does so for the last job.
    """
    with ThreadPoolExecutor(max_workers=1) as executor:
        pending_job = executor.submit(lambda: None)

        def submit_job(job: Callable[[], None]) -> None:
            nonlocal pending_job
            pending_job.result()
            pending_job = executor.submit(job)

        yield submit_job
        pending_job.result()
