"""The default architecture. Start at `model.py`, which holds the forward pass and names the other modules."""
