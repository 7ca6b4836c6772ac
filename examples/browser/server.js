// Serves the page on the loopback interface: node server.js [--model=flow.onnx] [--port=8000]
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { parseArgs } from "node:util";

const HOST = "127.0.0.1";
const PAGE_FILES = ["main.js", "flow_stream.js", "rendering.js"];
const RUNTIME_DIRECTORY = join(import.meta.dirname, "node_modules/onnxruntime-web/dist");
const RUNTIME_FILES = ["ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"];
const CONTENT_TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};
// Without cross-origin isolation, WebAssembly runs on one thread.
const ISOLATION_HEADERS = {
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Embedder-Policy": "require-corp",
};

const { values: options } = parseArgs({
  options: {
    model: { type: "string", default: join(import.meta.dirname, "flow.onnx") },
    port: { type: "string", default: "8000" },
  },
});
const pathByUrl = new Map([
  ["/", join(import.meta.dirname, "index.html")],
  ["/flow.onnx", options.model],
  ...PAGE_FILES.map((name) => [`/${name}`, join(import.meta.dirname, name)]),
  ...RUNTIME_FILES.map((name) => [`/onnxruntime/${name}`, join(RUNTIME_DIRECTORY, name)]),
]);

async function handleRequest(request, response) {
  const path = pathByUrl.get(request.url.split("?")[0]);
  const body = path && (await readFile(path).catch((error) => console.error(error.message)));
  if (!body) return response.writeHead(404).end();
  const contentType = CONTENT_TYPES[extname(path)] ?? "application/octet-stream";
  response.writeHead(200, { "Content-Type": contentType, ...ISOLATION_HEADERS }).end(body);
}

const server = createServer(handleRequest);
server.listen(Number(options.port), HOST, () => console.log(`http://${HOST}:${server.address().port}/`));
