// A picture from a prompt, as diffusers' pipelines for Stable Diffusion 1, 2 and XL draw it.

import { Tokenizer } from "@huggingface/tokenizers";
import { sample } from "./sampling.js";

// Beyond this, the tensors of a variant with no fixed size pass what browsers give a buffer.
const MOST_PIXELS = 1024 * 1024;

/** The prompt's tokens, cut or padded to the text encoder's length. */
export async function tokenize(model, suffix, prompt) {
  const [whole, special, config] = await Promise.all(
    [`tokenizer${suffix}/tokenizer.json`, `tokenizer${suffix}/special_tokens_map.json`, `text_encoder${suffix}/config.json`].map(
      (path) => model.json(path),
    ),
  );
  const tokenizer = new Tokenizer(whole, {});
  // A textual inversion of several vectors has a token for each: zork, zork_1, zork_2.
  const withFurtherVectors = (id) => {
    const further = whole.added_tokens.filter(({ content }) => content.replace(/_\d+$/, "") === tokenizer.id_to_token(id));
    return further.length > 1 ? further.map((token) => token.id) : id;
  };
  const ids = tokenizer.encode(prompt).ids.flatMap(withFurtherVectors);
  const length = config.max_position_embeddings;
  const kept = [...ids.slice(0, -1).slice(0, length - 1), ids.at(-1)];
  return [...kept, ...Array(length - kept.length).fill(tokenizer.token_to_id(special.pad_token.content ?? special.pad_token))];
}

/** The UNet's inputs that depend on the prompt. */
async function encode(model, prompt) {
  const encoders = [];
  for (const suffix of ["", "_2"].filter((it) => model.manifest.components[`text_encoder${it}`])) {
    const input_ids = [await tokenize(model, suffix, prompt)];
    encoders.push({ length: input_ids[0].length, ...(await model.run(`text_encoder${suffix}`, { input_ids })) });
  }
  if (encoders.length === 1) return { encoder_hidden_states: encoders[0].last_hidden_state[0] };
  // SDXL joins, for each token, both encoders' states before their last layers.
  const stateOf = (outputs, token) => {
    const [states] = outputs[`hidden_states.${Object.keys(outputs).filter((it) => it.startsWith("hidden_")).length - 2}`];
    const width = states.length / outputs.length;
    return [...states.subarray(token * width, (token + 1) * width)];
  };
  const tokens = Array.from({ length: encoders[0].length }, (_, token) => encoders.flatMap((it) => stateOf(it, token)));
  return { encoder_hidden_states: tokens.flat(), text_embeds: encoders[1].text_embeds[0] };
}

/** For a UNet that takes the guidance as an input. */
function embedGuidance(guidance, width) {
  const angles = Array.from({ length: width / 2 }, (_, at) => (guidance - 1) * 1000 * 1e-4 ** (at / (width / 2 - 1)));
  return [...angles.map(Math.sin), ...angles.map(Math.cos)];
}

/** Gives an ImageData. What the request leaves out is the model's own. */
export async function draw(model, report, request) {
  const { components, sampling, variant, pipeline } = model.manifest;
  const isXl = pipeline === "StableDiffusionXLPipeline";
  const ports = Object.fromEntries((components.unet?.inputs ?? []).map((port) => [port.name, port]));
  if (ports.sample?.shape[1] !== 4 || !components.text_encoder || !components.vae_decoder) {
    throw Error("This page draws from text with Stable Diffusion 1, 2 and XL only.");
  }
  const [index, scheduler, unet, vae] = await Promise.all(
    ["model_index.json", "scheduler/scheduler_config.json", "unet/config.json", "vae_decoder/config.json"].map((path) =>
      model.json(path),
    ),
  );
  const factor = 2 ** ((vae.decoder_block_out_channels ?? vae.block_out_channels).length - 1);
  const [width, height] = request.size ?? variant.size ?? sampling.size ?? Array(2).fill(unet.sample_size * factor);
  if (variant.size && `${variant.size}` !== `${[width, height]}`) throw Error(`This variant draws only ${variant.size.join("x")}.`);
  if (!variant.size && (!(width * height) || width * height > MOST_PIXELS || width % 8 || height % 8)) {
    throw Error("The sides must be multiples of 8, with no more pixels than 1024x1024.");
  }
  const isDistilled = scheduler._class_name === "LCMScheduler";
  const steps = request.steps ?? sampling.steps ?? (isDistilled ? 4 : 20);
  const guidance = request.guidance ?? sampling.guidance ?? (isDistilled && !ports.timestep_cond ? 1 : isXl ? 5 : 7.5);

  const prompts = [await encode(model, request.prompt)];
  if (guidance > 1 && !ports.timestep_cond) {
    const zeros = Object.fromEntries(Object.entries(prompts[0]).map(([name, row]) => [name, row.map(() => 0)]));
    const isZero = isXl && index.force_zeros_for_empty_prompt !== false && !sampling.negative_prompt;
    prompts.push(isZero ? zeros : await encode(model, sampling.negative_prompt ?? ""));
  }
  const sides = [height / factor, width / factor];
  const predict = async (latents, timestep) => {
    const inputs = {
      sample: prompts.map(() => latents),
      timestep: [[timestep]],
      encoder_hidden_states: prompts.map((it) => it.encoder_hidden_states),
      text_embeds: prompts.map((it) => it.text_embeds),
      time_ids: prompts.map(() => [height, width, 0, 0, height, width]),
      timestep_cond: [embedGuidance(guidance, unet.time_cond_proj_dim ?? 0)],
    };
    const [wanted, unwanted] = (await model.run("unet", inputs, sides)).out_sample;
    return prompts[1] ? wanted.map((number, at) => unwanted[at] + guidance * (number - unwanted[at])) : wanted;
  };
  const isWhole = ports.timestep.dtype === "int64";
  const length = 4 * sides[0] * sides[1];
  const latents = await sample(scheduler, { steps, length, seed: request.seed, isWhole, predict, report });

  report("Decoding", 1);
  const latent_sample = [latents.map((number) => number / vae.scaling_factor)];
  const [colours] = (await model.run("vae_decoder", { latent_sample }, sides)).sample;
  if (!colours.every(Number.isFinite)) throw Error("The picture came out as NaN. Try an fp32 variant.");
  const picture = new ImageData(width, height);
  const valueAt = (pixel, channel) => (channel < 3 ? (colours[channel * width * height + pixel] + 1) * 127.5 : 255);
  picture.data.set(picture.data.map((_, at) => valueAt(at >> 2, at & 3)));
  return picture;
}
