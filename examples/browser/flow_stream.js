// Runs a file of `tfflow export --format=onnx --streaming` on consecutive frames.
import * as ort from "./onnxruntime/ort.wasm.min.mjs";

const MAX_THREAD_COUNT = 4;

ort.env.wasm.proxy = true; // Inference runs in a worker, so the page stays responsive.
ort.env.wasm.numThreads = crossOriginIsolated ? Math.min(navigator.hardwareConcurrency, MAX_THREAD_COUNT) : 1;

/** Converts `ImageData` to a float32 RGB tensor [1, height, width, 3]. */
function toImageTensor({ data: rgba, width, height }) {
  const rgb = new Float32Array(3 * width * height);
  for (let index = 0; index < width * height; index++) {
    rgb[3 * index] = rgba[4 * index];
    rgb[3 * index + 1] = rgba[4 * index + 1];
    rgb[3 * index + 2] = rgba[4 * index + 2];
  }
  return new ort.Tensor(rgb, [1, height, width, 3]);
}

/** Loads a streaming export. Returns its frame `width` and `height` in px, and `createStream`. */
export async function loadModel(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} is missing; docs/serving.md explains how to export it`);
  const session = await ort.InferenceSession.create(await response.bytes());
  const shapes = Object.fromEntries(session.inputMetadata.map(({ name, shape }) => [name, shape]));
  if (!shapes.state) throw new Error(`${url} has no state input; export it with --streaming`);
  const [, height, width] = shapes.image;

  /**
   * Returns an async function for the frames of one video. It takes `ImageData`, and returns null for the first frame.
   * For each later one it returns the flat arrays `flow` (u, v in px), `confidence` and `occlusion`, which describe the
   * pixels of the previous frame.
   */
  function createStream() {
    let state = null;
    return async function estimateFlow(frame) {
      const isFirstFrame = state === null;
      state ??= new ort.Tensor(new Float32Array(shapes.state[1]), shapes.state);
      const outputs = await session.run({ image: toImageTensor(frame), state });
      state = outputs.next_state;
      if (isFirstFrame) return null;
      return { flow: outputs.flow.data, confidence: outputs.confidence.data, occlusion: outputs.occlusion.data };
    };
  }

  return { width, height, createStream };
}
