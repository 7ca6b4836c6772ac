"""Training of descriptor networks and flow decoders on converted records. `run.py` is the entry point."""
