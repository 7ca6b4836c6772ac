"""Resumable runs that write the flow of a frame sequence, or of a directory tree of videos, to files."""
