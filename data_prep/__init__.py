"""Conversion of datasets and generated scenes into triplet records."""
