"""Utilities that every other package uses: errors, configs, progress bars and lazy imports."""
