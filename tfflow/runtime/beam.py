"""Execution of independent jobs on Apache Beam."""

import argparse
import importlib.util
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from tfflow.core.errors import InputError
from tfflow.io.files import make_temporary_path, read_document, write_document
from tfflow.io.paths import Location, remove_directory, to_absolute

_RESULT_FORMAT_VERSION = 1


def _make_pipeline(beam_options: str) -> Any:
    """Makes an empty pipeline. Unknown options are rejected, because Beam would ignore them."""
    if not importlib.util.find_spec("apache_beam"):
        raise InputError('--beam_options needs Apache Beam: pip install "tfflow[beam]"')
    import apache_beam as beam
    from apache_beam.runners.portability.portable_runner import PortableRunner

    unknown_options: list[str] = []

    def collect_unknown_options(parser: argparse.ArgumentParser) -> None:
        _, unparsed_arguments = parser.parse_known_args(arguments)
        unknown_options.extend(unparsed_arguments)

    try:
        arguments = shlex.split(beam_options)
        pipeline = beam.Pipeline(argv=arguments)
        pipeline.options.get_all_options(add_extra_args_fn=collect_unknown_options)
    except ValueError as error:
        raise InputError(f"--beam_options={beam_options}: {error}") from None
    except SystemExit:  # argparse exits after it has printed the invalid value.
        raise InputError(f"--beam_options={beam_options}: is not valid") from None
    # The job server of a portable runner defines further options.
    if unknown_options and not isinstance(pipeline.runner, PortableRunner):
        raise InputError(f"--beam_options: Beam has no option {unknown_options[0]}")
    return pipeline


def _get_result_path(results_directory: Location, job_index: int) -> Location:
    return results_directory / f"{job_index}.json"


def _run_job[Job](indexed_job: tuple[int, Job], function: Callable[[Job], object], results_directory: Location) -> None:
    job_index, job = indexed_job
    try:
        document = {"result": function(job)}
    except InputError as error:  # A runner would retry the job, and then report the message inside a traceback.
        document = {"error": str(error)}
    write_document(_get_result_path(results_directory, job_index), document, version=_RESULT_FORMAT_VERSION)


def map_with_beam[Job](
    function: Callable[[Job], object], jobs: Sequence[Job], *, beam_options: str, output_directory: Location
) -> list[Any]:
    """Applies `function` to each job in a Beam pipeline.

    Args:
        function: A picklable function that returns a JSON value.
        jobs: The picklable arguments.
        beam_options: The pipeline options, as one command-line string.
        output_directory: A directory that all workers can access. The results pass through a hidden subdirectory.

    Returns:
        The results, in the order of `jobs`.

    Raises:
        InputError: If `beam_options` is invalid, or with the message of the first job that raised one.
    """
    pipeline = _make_pipeline(beam_options)
    import apache_beam as beam

    results_directory = make_temporary_path(to_absolute(output_directory) / "beam")
    result_paths = [_get_result_path(results_directory, job_index) for job_index in range(len(jobs))]
    try:
        with pipeline:
            pipeline | beam.Create(enumerate(jobs)) | beam.Map(_run_job, function, results_directory)
        documents = [read_document(path, max_version=_RESULT_FORMAT_VERSION) for path in result_paths]
    finally:
        remove_directory(results_directory)
    for document in documents:
        if "error" in document:
            raise InputError(document["error"])
    return [document["result"] for document in documents]
