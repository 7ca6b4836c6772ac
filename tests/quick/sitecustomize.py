"""Garbage collector settings for the test process and its subprocesses.

Tracing allocates millions of objects, and traversing them in each collection is slow.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
