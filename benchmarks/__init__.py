"""Benchmarks of speed and accuracy at full size. Run them on an idle machine; docs/results.md lists the commands."""
