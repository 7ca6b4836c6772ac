"""The model as files for other runtimes: SavedModel, LiteRT and ONNX."""
