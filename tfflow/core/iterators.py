"""Iterator helpers."""

import collections
from collections.abc import Iterable, Iterator


def duplicate_iterator[T](items: Iterable[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Returns two iterators over `items`, and holds only the items that are between them.

    `itertools.tee` frees items in blocks of 57, which is too much memory for video frames.
    """
    remaining_items = iter(items)
    buffers: tuple[collections.deque[T], ...] = (collections.deque(), collections.deque())

    def iterate_items(buffer: collections.deque[T], other_buffer: collections.deque[T]) -> Iterator[T]:
        while True:
            while buffer:
                yield buffer.popleft()
            try:
                item = next(remaining_items)
            except StopIteration:
                return
            other_buffer.append(item)
            yield item

    return iterate_items(*buffers), iterate_items(*reversed(buffers))
