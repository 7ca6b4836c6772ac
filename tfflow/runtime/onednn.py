"""The CPU's vector instruction sets, and the decision to enable oneDNN. This module does not import TensorFlow."""

import os
import sys

# The values of OpenCV's CV_CPU_AVX2 and CV_CPU_AVX512_SKX.
_OPENCV_FEATURE_AVX2 = 11
_OPENCV_FEATURE_AVX512 = 256


def _has_cpu_feature(opencv_feature: int) -> bool:
    import cv2  # Deferred, so that importing this module does not delay `--help`.

    return cv2.checkHardwareSupport(opencv_feature)


def has_avx2() -> bool:
    """Returns whether the CPU supports AVX2."""
    return _has_cpu_feature(_OPENCV_FEATURE_AVX2)


def has_avx512() -> bool:
    """Returns whether the CPU supports AVX-512."""
    return _has_cpu_feature(_OPENCV_FEATURE_AVX512)


def enable_onednn() -> None:
    """Enables oneDNN on a CPU with AVX2, unless TF_ENABLE_ONEDNN_OPTS is already set.

    By default TensorFlow enables oneDNN only on newer CPUs. It reads the variable on import, so a later call does
    nothing. oneDNN adds a second to the startup time, which only long jobs recover.
    """
    if has_avx2() and "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
