from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tfflow.runtime import recording


def compute_outputs(tensor1, tensor2, factor):
    """Has constants, lists of inputs and of outputs, several named outputs, copies and a repeated op."""
    left, right = tf.split(tensor1 * factor, 2, axis=1)
    ramp = tf.range(tensor1.shape[1] // 2, dtype=tf.float32)
    values, indices = tf.math.top_k(tf.stop_gradient(tensor2), k=2)
    copy = tf.reshape(tensor2, tensor2.shape)
    return {"sum": tf.concat([right + ramp, left], axis=1) - copy + tensor1 * factor, "top": (values, indices)}


def make_tensors(*, seed, row_count=2):
    return tf.unstack(np.random.default_rng(seed).normal(size=(2, row_count, 4)).astype(np.float32))


def assert_nests_equal(actual, expected):
    tf.nest.map_structure(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("use_serial_ops", [False, True])
def test_record_function_replays_ops_on_other_values_without_python(monkeypatch, use_serial_ops):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    function = mock.Mock(side_effect=compute_outputs)
    recorded = recording.record_function(
        function, traced_function=None, max_size_count=1, use_serial_ops=use_serial_ops
    )
    for seed in range(3):
        tensors = make_tensors(seed=seed)
        assert_nests_equal(recorded(*tensors, 3.0), compute_outputs(*tensors, 3.0))
    assert function.call_count == 1


def test_record_function_distinguishes_arguments_that_were_one_tensor():
    recorded = recording.record_function(compute_outputs, traced_function=None, max_size_count=1)
    tensor1, tensor2 = make_tensors(seed=0)
    recorded(tensor1, tensor1, 3.0)
    assert_nests_equal(recorded(tensor1, tensor2, 3.0), compute_outputs(tensor1, tensor2, 3.0))


def test_record_function_records_each_python_argument():
    recorded = recording.record_function(compute_outputs, traced_function=None, max_size_count=1)
    tensors = make_tensors(seed=0)
    for factor in (2.0, 3.0, 2.0, 3.0):
        assert_nests_equal(recorded(*tensors, factor), compute_outputs(*tensors, factor))


def test_record_function_runs_further_sizes_traced():
    traced_function = mock.Mock()
    recorded = recording.record_function(compute_outputs, traced_function=traced_function, max_size_count=2)
    for row_count in (1, 2, 3, 1, 2):
        recorded(*make_tensors(seed=0, row_count=row_count), 3.0)
    assert [len(call.args[0]) for call in traced_function.call_args_list] == [3]


def test_record_function_inlines_a_recorded_function_that_it_calls():
    inner = recording.record_function(lambda tensor: tensor + 1, traced_function=None, max_size_count=1)
    outer = recording.record_function(lambda tensor: 2 * inner(tensor), traced_function=None, max_size_count=1)
    inner(tf.constant([0.0]))
    outer(tf.constant([1.0]))
    np.testing.assert_array_equal(outer(tf.constant([4.0])), [10])
