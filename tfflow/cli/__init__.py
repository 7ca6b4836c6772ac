"""The command line: one module for each command. No other package parses flags or imports data_prep.

A command module has `USAGE`, `define_flags(flags)` and `run_command(flags, arguments)`, and its docstring is its help
text. `run_command` validates what it can before it imports TensorFlow, so that help and flag errors appear immediately.
"""
