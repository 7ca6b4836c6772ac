"""`duplicate_iterator`."""

import itertools
import weakref

import numpy as np

from tfflow.core.iterators import duplicate_iterator


def test_duplicate_iterator_yields_every_item_whichever_iterator_leads():
    iterator1, iterator2 = duplicate_iterator(range(5))
    assert list(itertools.islice(iterator1, 2)) == [0, 1]
    assert list(iterator2) == [0, 1, 2, 3, 4]
    assert list(iterator1) == [2, 3, 4]


def test_duplicate_iterator_frees_the_items_that_both_have_passed():
    iterator1, iterator2 = duplicate_iterator(np.zeros(1) for _ in range(5))
    reference = weakref.ref(next(iterator1))
    next(iterator1)
    assert reference() is not None
    next(iterator2)
    assert reference() is None
