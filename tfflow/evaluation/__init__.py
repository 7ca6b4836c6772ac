"""Benchmark metrics, reports, submissions and flow visualization."""
