// Shows the flow of a video file or the camera. Frames that arrive while the model runs are dropped.
import { loadModel } from "./flow_stream.js";
import { computeColorScale, renderConfidence, renderFlow } from "./rendering.js";

const RATE_WINDOW_SIZE = 20; // The frame rate is averaged over this many results.

const statusElement = document.querySelector("[role=status]");
const metricsElement = document.getElementById("metrics");
const fileInput = document.getElementById("file");
const cameraButton = document.getElementById("camera");
const getContext = (canvasId) => document.getElementById(canvasId).getContext("2d");

addEventListener("unhandledrejection", ({ reason }) => (statusElement.textContent = reason.message ?? reason));

const model = await loadModel("flow.onnx");
const { width, height } = model;
for (const canvas of document.querySelectorAll("canvas")) Object.assign(canvas, { width, height });
const captureContext = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
const visualization = new ImageData(width, height);
let playback = new AbortController();

/** Scales the current frame of `video` to cover the model's size, and returns its center as `ImageData`. */
function captureFrame(video) {
  const scale = Math.max(width / video.videoWidth, height / video.videoHeight);
  const scaledWidth = scale * video.videoWidth;
  const scaledHeight = scale * video.videoHeight;
  captureContext.drawImage(video, (width - scaledWidth) / 2, (height - scaledHeight) / 2, scaledWidth, scaledHeight);
  return captureContext.getImageData(0, 0, width, height);
}

function drawResult(frame, { flow, confidence, occlusion }, colorScale) {
  getContext("frame").putImageData(frame, 0, 0);
  renderFlow(visualization, flow, colorScale);
  getContext("flow").putImageData(visualization, 0, 0);
  renderConfidence(visualization, confidence, occlusion);
  getContext("confidence").putImageData(visualization, 0, 0);
}

/** Yields the latest frame of `video` on demand, and none of them twice, until `signal` aborts. */
async function* readFrames(video, signal) {
  const requestFrame = () => new Promise((resolve) => video.requestVideoFrameCallback(resolve));
  let frameArrival = requestFrame();
  await video.play();
  while (true) {
    await frameArrival;
    if (signal.aborted) return;
    frameArrival = requestFrame();
    yield captureFrame(video);
  }
}

async function showFlow(video, signal) {
  const estimateFlow = model.createStream();
  let finishTimes = [];
  let previousFrame = null;
  for await (const frame of readFrames(video, signal)) {
    const startTime = performance.now();
    const result = await estimateFlow(frame);
    if (signal.aborted) return;
    finishTimes = [...finishTimes.slice(-RATE_WINDOW_SIZE), performance.now()];
    if (result) {
      const colorScale = computeColorScale(result.flow);
      drawResult(previousFrame, result, colorScale);
      const frameRate = (1000 * (finishTimes.length - 1)) / (finishTimes.at(-1) - finishTimes[0]);
      const modelTime = finishTimes.at(-1) - startTime;
      metricsElement.textContent =
        `${frameRate.toFixed(1)} frames/s, ${modelTime.toFixed(0)} ms in the model, ` +
        `full saturation at ${colorScale.toFixed(1)} px`;
    }
    previousFrame = frame;
  }
}

/** Stops the current source, and plays the video element's `source` properties. `release` runs when that stops. */
async function playSource(name, source, release) {
  playback.abort();
  playback = new AbortController();
  const { signal } = playback;
  const video = Object.assign(document.createElement("video"), { muted: true, loop: true, playsInline: true }, source);
  signal.addEventListener("abort", () => {
    video.pause();
    release();
  });
  statusElement.textContent = `${name} at ${width}x${height}`;
  metricsElement.textContent = "";
  try {
    await showFlow(video, signal);
  } catch (error) {
    if (!signal.aborted) statusElement.textContent = `${name}: ${error.message}`;
  }
}

fileInput.addEventListener("change", async () => {
  const [file] = fileInput.files;
  if (!file) return;
  const src = URL.createObjectURL(file);
  await playSource(file.name, { src }, () => URL.revokeObjectURL(src));
});

cameraButton.addEventListener("click", async () => {
  const srcObject = await navigator.mediaDevices.getUserMedia({ video: { width, height } });
  fileInput.value = "";
  await playSource("Camera", { srcObject }, () => srcObject.getTracks().forEach((track) => track.stop()));
});

document.querySelector("fieldset").disabled = false;
statusElement.textContent = "Choose a video file or the camera.";
