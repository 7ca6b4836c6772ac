"""File input and output: images, videos, frame sequences, flow files and atomic writes."""
