"""Numerical operations, as plain functions on batched tensors.

Coordinates and flow vectors are (x, y). Unless a docstring says otherwise, their unit is the pixel of the feature map
that they refer to, not the pixel of the input image.
"""
