"""Flow for image pairs and frame streams: the estimator, its results and the tensor functions."""
