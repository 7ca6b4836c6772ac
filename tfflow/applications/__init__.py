"""Applications of flow: point tracking, frame interpolation and video stabilization."""
