"""How code runs: execution modes, tracing, oneDNN, private TensorFlow and Keras APIs, replicas, threads and Beam.

The modules `beam`, `devices`, `execution`, `onednn` and `threads` can be imported without importing TensorFlow.
"""
