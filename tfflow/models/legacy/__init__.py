"""The architecture "pyramid_v1", which the weights of release 0.3.0 need. It gets no features.

Only `tfflow.models.registry` imports this package. Feature maps here are channels-last, [B, h, w, C].
"""
