"""Video reading and writing with PyAV."""
