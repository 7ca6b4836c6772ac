"""Runs an export through both loaders in a process that cannot import tfflow: client.py EXPORT DIRECTORY."""

import sys
from pathlib import Path

import tensorflow as tf

sys.modules["tfflow"] = None
export_directory = sys.argv[1]
data_directory = Path(sys.argv[2])
request = {}
for name in ("first", "second"):
    paths = sorted(data_directory.glob(f"*_{name}.*"))
    request[f"{name}_bytes"] = [path.read_bytes() for path in paths]

signature = tf.saved_model.load(export_directory).signatures["serving_default"]
responses = {"v2": signature(**{name: tf.constant(files) for name, files in request.items()})["flow_bytes"].numpy()}
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], export_directory).signature_def["serving_default"]
    feed = {signature.inputs[name].name: files for name, files in request.items()}
    responses["v1"] = session.run(signature.outputs["flow_bytes"].name, feed)
for loader, files in responses.items():
    for index, content in enumerate(files):
        (data_directory / f"{index}_{loader}.flo").write_bytes(content)
