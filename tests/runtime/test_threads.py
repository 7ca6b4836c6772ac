import threading

import pytest

from tfflow.runtime import threads


def test_map_concurrently_overlaps_items_and_keeps_their_order(monkeypatch):
    monkeypatch.setattr(threads, "_PIPELINE_THREAD_COUNT", 2)
    second_item_finished = threading.Event()

    def negate_item(item):
        if item == 0:
            assert second_item_finished.wait(timeout=10)
        second_item_finished.set()
        return -item

    results = threads.map_concurrently(negate_item, range(8), is_concurrent_fn=lambda item: item != 5)
    assert list(results) == [-item for item in range(8)]


@pytest.mark.parametrize(("is_concurrent", "expected_next_item"), [(False, 1), (True, 3)])
def test_map_concurrently_bounds_its_read_ahead(monkeypatch, is_concurrent, expected_next_item):
    monkeypatch.setattr(threads, "_PIPELINE_THREAD_COUNT", 2)
    items = iter(range(100))
    next(threads.map_concurrently(str, items, is_concurrent_fn=lambda _: is_concurrent))
    assert next(items) == expected_next_item


def test_map_concurrently_yields_pending_results_before_an_iterator_error():
    def generate_items():
        yield from (1, 2)
        raise ValueError("unreadable")

    results = threads.map_concurrently(str, generate_items(), is_concurrent_fn=lambda _: True)
    assert [next(results), next(results)] == ["1", "2"]
    with pytest.raises(ValueError, match="unreadable"):
        next(results)
