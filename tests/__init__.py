from tfflow.runtime.onednn import enable_onednn

enable_onednn()  # As the commands do, because some tests compare a command's output with that of their own process.
