// node run.mjs PROVIDER MODEL: one run in onnxruntime-node. Inputs and outputs are JSON, on the standard streams.

import { json } from "node:stream/consumers";
import * as ort from "onnxruntime-node";

const [provider, model] = process.argv.slice(2);
const session = await ort.InferenceSession.create(model, { executionProviders: [provider] });
const tensorOf = ({ type, dims, data }) => new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
const inputs = Object.entries(await json(process.stdin)).map(([name, each]) => [name, tensorOf(each)]);
const outputs = await session.run(Object.fromEntries(inputs));
const plain = ({ type, dims, data }) => ({ type, dims, data: Array.from(data) });
console.log(JSON.stringify(Object.fromEntries(session.outputNames.map((name) => [name, plain(outputs[name])]))));
