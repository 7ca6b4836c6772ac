import numpy as np
import pytest
import tensorflow as tf
from tensorboard.plugins.hparams import metadata

import tfflow
from tests.training.configs import SMALL_PYRAMID
from tests.training.event_files import read_events, read_summaries, read_values
from tests.training.records import generate_samples, serialize_translation
from tfflow.models import registry
from tfflow.training.config import TrainConfig
from tfflow.training.summaries import TensorBoardCallback, make_distractor_summary, make_flow_summary
from tfflow.training.validation import FlowValidator

CONFIG = TrainConfig(steps_per_epoch=25, crop_height=64, crop_width=96, anchor_count=8)


def log_steps(work_directory, *, start, stop, summary_fns=()):
    """Logs steps whose loss is their index, as a run does that resumes after `start` steps."""
    callback = TensorBoardCallback(
        work_directory / "logs",
        CONFIG,
        summary_fns=summary_fns,
        hyperparameters={"start": start},
        completed_steps=start,
    )
    if start == 0:
        callback.write_metrics({"val_loss": 0.0})
    for step in range(start, stop):
        epoch, batch_index = divmod(step, CONFIG.steps_per_epoch)
        callback.on_train_batch_end(batch_index, {"loss": step, "learning_rate": 0.1, "gradient_norm": 1.0})
        if batch_index == CONFIG.steps_per_epoch - 1:
            callback.on_epoch_end(epoch, {"val_loss": 1.0})
    callback.on_train_end({})


@pytest.mark.parametrize(("checkpoint_step", "killed_step"), [(0, 13), (25, 40), (25, 50)])
def test_tensorboard_callback_logs_each_step_once_after_resume(tmp_path, checkpoint_step, killed_step):
    log_steps(tmp_path, start=0, stop=killed_step)
    (event_path,) = (tmp_path / "logs").iterdir()
    event_path.write_bytes(event_path.read_bytes()[:-5])
    log_steps(tmp_path, start=checkpoint_step, stop=50)
    events = read_events(tmp_path)
    assert [step for step, _ in events["step/loss"]] == [6, 12, 18, 24, 25, 31, 37, 43, 49, 50]
    assert dict(events["step/loss"])[31] == np.mean(range(25, 31))
    assert [step for step, _ in events["validation/loss"]] == [0, 25, 50]
    (session,) = (value for _, value in read_summaries(tmp_path) if value.tag == metadata.SESSION_START_INFO_TAG)
    hyperparameters = metadata.parse_session_start_info_plugin_data(session.metadata.plugin_data.content).hparams
    assert hyperparameters["start"].number_value == checkpoint_step


def test_summaries_exclude_crop_offset_from_motion(tmp_path):
    shift = (-70, 11)
    record = serialize_translation(shift, height=130, width=500, triplet_count=500)
    candidates = generate_samples(record, CONFIG, count=20, augment=False)
    sample = next(candidate for candidate in candidates if np.linalg.norm(candidate.flow[0, 0]) < 45)
    dataset = tf.data.Dataset.from_tensors(sample)
    validator = FlowValidator(dataset, lambda images: {"flow": sample.flow[None]})
    assert validator.compute_metrics()["val_flow_epe"] == 0

    network = registry.build_descriptor_network("pyramid", SMALL_PYRAMID, seed=0)
    summary_fns = [make_flow_summary(validator), make_distractor_summary(dataset, network)]
    log_steps(tmp_path, start=0, stop=0, summary_fns=summary_fns)
    logs = read_values(tmp_path)
    _, _, png = logs["frame_flow_truth/0"][0]
    flow_tiles = tf.io.decode_png(png).numpy()[:, 96:]
    np.testing.assert_array_equal(flow_tiles, tfflow.colorize(np.full((64, 192, 2), shift, np.float32)))
    assert [tag for tag in logs if tag.startswith("distractors/")] == ["distractors/60_to_90_px"]
