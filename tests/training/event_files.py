"""Readers of a work directory's TensorBoard logs."""

import collections

import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader


def read_summaries(work_directory):
    """Returns every (step, summary value) in the event files, without the purging that TensorBoard applies."""
    events = []
    for path in (work_directory / "logs").iterdir():
        events += EventFileLoader(str(path)).Load()
    events.sort(key=lambda event: event.wall_time)
    return [(event.step, value) for event in events for value in event.summary.value]


def read_events(work_directory):
    """Returns each tag's list of (step, array)."""
    events = collections.defaultdict(list)
    for step, value in read_summaries(work_directory):
        if not value.tag.startswith("_hparams_"):
            events[value.tag].append((step, tf.make_ndarray(value.tensor)))
    return dict(events)


def read_values(work_directory):
    """Returns each tag's list of arrays."""
    return {tag: [value for _, value in events] for tag, events in read_events(work_directory).items()}
