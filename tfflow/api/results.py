"""Resolves `tfflow.api.results.Result`, the class path in pickles that release 0.4.0 wrote."""

from tfflow.inference.result import Result

__all__ = ["Result"]
