"""Runs a LiteRT or ONNX file in a process that cannot import TensorFlow: portable_client.py FILE PAIRS OUTPUTS."""

import sys

import numpy as np

sys.modules["tensorflow"] = None
sys.modules["tfflow"] = None
model_path, pairs_path, output_path = sys.argv[1:]
if model_path.endswith(".onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)

    def run_model(**inputs):
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, inputs), strict=True))
else:
    from ai_edge_litert.interpreter import Interpreter

    run_model = Interpreter(model_path).get_signature_runner()
results = [run_model(first=image1[None], second=image2[None]) for image1, image2 in np.load(pairs_path)]
np.savez(output_path, **{name: [result[name] for result in results] for name in results[0]})
