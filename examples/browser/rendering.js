// Renders the model's outputs into `ImageData`. Flow has the colors of `tfflow.colorize`.

// The Middlebury color wheel (Baker et al. 2011) has red, yellow, green, cyan, blue and magenta at these positions.
const KEY_POSITIONS = [0, 15, 21, 25, 36, 49, 55];
const KEY_COLORS = [[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1], [1, 0, 0]];
const HUE_COUNT = 1024; // a power of two
const MIN_SCALE = 2; // px; keeps a static scene white
const SCALE_QUANTILE = 0.99;
const SCALE_SAMPLE_STRIDE = 37; // in pixels

function interpolateColor(hueIndex) {
  const position = (hueIndex * KEY_POSITIONS.at(-1)) / HUE_COUNT;
  const key = KEY_POSITIONS.findLastIndex((keyPosition) => keyPosition <= position);
  const fraction = (position - KEY_POSITIONS[key]) / (KEY_POSITIONS[key + 1] - KEY_POSITIONS[key]);
  return KEY_COLORS[key].map((value, channel) => value + fraction * (KEY_COLORS[key + 1][channel] - value));
}

const COLOR_WHEEL = Float32Array.from(Array.from({ length: HUE_COUNT }, (_, index) => interpolateColor(index)).flat());

/** Computes the magnitude of full saturation, in px, from a sample of the interleaved (u, v) of `flow`. */
export function computeColorScale(flow) {
  const magnitudes = new Float32Array(Math.ceil(flow.length / 2 / SCALE_SAMPLE_STRIDE)).map((_, sampleIndex) => {
    const offset = 2 * SCALE_SAMPLE_STRIDE * sampleIndex;
    return Math.hypot(flow[offset], flow[offset + 1]);
  });
  return Math.max(MIN_SCALE, magnitudes.sort()[Math.floor(SCALE_QUANTILE * magnitudes.length)]);
}

/** Renders direction as hue, and magnitude as saturation, which is full at `scale` px. */
export function renderFlow({ data: rgba }, flow, scale) {
  for (let index = 0; index < flow.length / 2; index++) {
    const u = flow[2 * index];
    const v = flow[2 * index + 1];
    const hueIndex = Math.round((Math.atan2(v, u) * HUE_COUNT) / (2 * Math.PI)) & (HUE_COUNT - 1);
    const saturation = Math.min(Math.sqrt(u * u + v * v) / scale, 1);
    for (let channel = 0; channel < 3; channel++) {
      rgba[4 * index + channel] = 255 * (1 - saturation * (1 - COLOR_WHEEL[3 * hueIndex + channel]));
    }
    rgba[4 * index + 3] = 255;
  }
}

/** Renders confidence in gray, and occluded pixels in red. */
export function renderConfidence({ data: rgba }, confidence, occlusion) {
  for (let index = 0; index < confidence.length; index++) {
    const gray = occlusion[index] ? 0 : 255 * confidence[index];
    rgba[4 * index] = occlusion[index] ? 255 : gray;
    rgba[4 * index + 1] = gray;
    rgba[4 * index + 2] = gray;
    rgba[4 * index + 3] = 255;
  }
}
