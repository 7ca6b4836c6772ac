"""Flow models and descriptor networks, with their configs and weight files."""
