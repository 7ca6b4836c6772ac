"""The process-wide settings of the commands. No other part of the package changes any of them."""

import faulthandler
import gc
import logging
import os
import shutil
import signal
import sys

from tfflow.core.lazy import tf
from tfflow.runtime.threads import INTRA_OP_THREADS_VARIABLE

_STDERR_DESCRIPTOR = 2


class TerminationSignal(KeyboardInterrupt):
    """The exception that SIGTERM and SIGHUP raise in the main thread."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def install_signal_handlers() -> None:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does. A signal that is ignored, as under nohup, stays so."""
    is_terminating = False

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal is_terminating
        if not is_terminating:  # shells and `timeout` send the signal twice, which would abort the cleanup
            is_terminating = True
            raise TerminationSignal(signal_number)

    for signal_number in signal.Signals:
        if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, handle_signal)


def set_library_environment() -> None:
    """Sets the environment variables that libraries read on import. Beam's workers inherit them."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on TensorFlow's cores
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # TensorFlow would otherwise allocate all GPU memory


def silence_native_logs() -> None:
    """Discards what TensorFlow, libpng and FFmpeg write directly to file descriptor 2. `sys.stderr` keeps working.

    No option of those libraries silences all of it. If TF_CPP_MIN_LOG_LEVEL is set, to any value, nothing is discarded.
    """
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    logging.disable(logging.ERROR)  # TensorFlow logs retracing, Beam its setup, and tifffile corrupt files
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(_STDERR_DESCRIPTOR), "w", buffering=1, errors="backslashreplace")
    faulthandler.enable(sys.stderr)
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)


def _print_device() -> None:
    """Prints the device, because a broken CUDA installation falls back to the CPU with only a native log message."""
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
        description = f"GPU ({name}, of {len(gpus)})" if len(gpus) > 1 else f"GPU ({name})"
    elif shutil.which("nvidia-smi"):
        description = "CPU; TensorFlow cannot use this machine's GPU, and TF_CPP_MIN_LOG_LEVEL=0 shows why"
    else:
        description = "CPU"
    print(f"device: {description}", flush=True)


def disable_garbage_collection() -> None:
    """Saves a short job a second: imports and tracing allocate millions of objects that never become garbage."""
    gc.disable()


def _set_inference_options() -> None:
    tf.config.experimental.enable_tensor_float_32_execution(False)  # so that a GPU computes the same flow as the CPU
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # Grappler costs more than it saves


def configure_single_pair_inference() -> None:
    """Configures the process for one pair. oneDNN is not requested, because it adds a second to the startup."""
    disable_garbage_collection()
    _set_inference_options()


def request_serial_ops() -> None:
    """Makes TensorFlow run each op on one thread, which is more efficient if several pairs occupy the cores."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(INTRA_OP_THREADS_VARIABLE, "1")


def configure_inference() -> None:
    """Configures the process for many pairs, and prints the device."""
    from tfflow.runtime.onednn import enable_onednn

    enable_onednn()
    _set_inference_options()
    _print_device()


def configure_training() -> None:
    """Configures the process for training, and prints the device.

    Ops are deterministic, so that a resumed run equals an uninterrupted one on a GPU too.
    """
    from tfflow.runtime.onednn import enable_onednn

    enable_onednn()
    tf.config.experimental.enable_op_determinism()
    _print_device()
