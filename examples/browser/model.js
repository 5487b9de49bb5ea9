// An artifact's files, checked against its manifest, and its graphs on WebGPU.

import * as ort from "onnxruntime-web/webgpu";

const ARRAYS = { float32: Float32Array, float16: globalThis.Float16Array, int32: Int32Array };

/** Gives a function from a path in the artifact to a Response. The address may be a variant's page on the Hub. */
export function fromAddress(address) {
  if (!address.trim()) throw Error("Give an address or a folder.");
  const base = address.trim().replace("/tree/", "/resolve/").replace(/\/?$/, "/");
  return (path) => fetch(base + path);
}

export function fromFolder(files) {
  const byPath = new Map([...files].map((file) => [file.webkitRelativePath.replace(/^.*?\//, ""), file]));
  return async (path) => new Response(byPath.get(path), { status: byPath.has(path) ? 200 : 404 });
}

export class Model {
  #sessions = new Map();

  static async open(read, report) {
    const adapter = await navigator.gpu?.requestAdapter();
    if (!adapter) throw Error("This browser has no WebGPU.");
    const response = await read("manifest.json");
    if (!response.ok) throw Error("There is no manifest.json there. Choose one variant, not a whole repository.");
    const manifest = await response.json();
    if (manifest.variant.target !== "webgpu") throw Error(`This variant is for ${manifest.variant.target}, not webgpu.`);
    const hasHalves = [manifest.variant, ...Object.values(manifest.components)].some((it) => it.precision === "fp16");
    if (hasHalves && !(adapter.features.has("shader-f16") && ARRAYS.float16)) {
      throw Error("This GPU or browser has no fp16. Choose an fp32 variant.");
    }
    return Object.assign(new Model(), { manifest, read, report });
  }

  async bytes(path) {
    const entry = this.manifest.files[path];
    if (!entry) throw Error(`This variant has no ${path}. Build it again with a newer publisher.`);
    const response = await this.read(path);
    if (!response.ok) throw Error(`${path} cannot be read (status ${response.status}).`);
    const bytes = new Uint8Array(entry.size);
    let length = 0;
    const write = (chunk) => {
      if (length + chunk.length <= entry.size) bytes.set(chunk, length);
      length += chunk.length;
      this.report(`Loading ${path}`, length / entry.size);
    };
    await response.body.pipeTo(new WritableStream({ write }));
    const hash = [...new Uint8Array(await crypto.subtle.digest("SHA-256", bytes))];
    if (length !== entry.size || hash.map((byte) => byte.toString(16).padStart(2, "0")).join("") !== entry.sha256) {
      throw Error(`${path} is damaged: it does not have the manifest's checksum.`);
    }
    return bytes;
  }

  async json(path) {
    return JSON.parse(new TextDecoder().decode(await this.bytes(path)));
  }

  async #session(name) {
    if (!this.#sessions.has(name)) {
      // A browser cannot look beside the graph for its weights, so it is handed each of their files.
      const externalData = [];
      for (const path of Object.keys(this.manifest.files)) {
        if (!path.startsWith(`${name}/weights`)) continue;
        externalData.push({ path: path.slice(name.length + 1), data: await this.bytes(path) });
      }
      const graph = await this.bytes(`${name}/model.onnx`);
      this.report(`Preparing ${name}`, 1);
      const provider = { name: "webgpu", enableMatmulFp32Accumulation: true };
      const options = { executionProviders: [provider], externalData, logSeverityLevel: 3 };
      this.#sessions.set(name, await ort.InferenceSession.create(graph, options));
    }
    return this.#sessions.get(name);
  }

  /** Each input is a list of rows of numbers, and so is each output. `sides` are the latents' height and width. */
  async run(name, inputs, sides = []) {
    const feeds = {};
    for (const { name: input, dtype, shape } of this.manifest.components[name].inputs) {
      // Where the variant fixes its batch, the rows repeat to fill it.
      const rows = inputs[input];
      const count = Number.isInteger(shape[0]) ? shape[0] : rows.length;
      const numbers = Array.from({ length: count }, (_, at) => Array.from(rows[at % rows.length])).flat();
      const sizes = shape.map((size, axis) => (axis > 1 && shape.length === 4 ? sides[axis - 2] : size));
      const known = sizes.slice(1).reduce((product, size) => product * (Number.isInteger(size) ? size : 1), 1);
      const rest = sizes.slice(1).map((size) => (Number.isInteger(size) ? size : rows[0].length / known));
      const data = dtype === "int64" ? BigInt64Array.from(numbers, BigInt) : ARRAYS[dtype].from(numbers);
      feeds[input] = new ort.Tensor(dtype, data, [count, ...rest]);
    }
    const outputs = Object.entries(await (await this.#session(name)).run(feeds));
    const rowsOf = ({ data, dims: [count], size }) =>
      Array.from({ length: count }, (_, at) => Float32Array.from(data.subarray((at * size) / count, ((at + 1) * size) / count)));
    return Object.fromEntries(outputs.map(([output, tensor]) => [output, rowsOf(tensor)]));
  }

  async close() {
    for (const session of this.#sessions.values()) await session.release();
    this.#sessions.clear();
  }
}
