"""The module path that pickled results of release 0.4.0 refer to. The code is in `tfflow.inference`."""
