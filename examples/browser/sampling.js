// The steps from noise to a picture's latents: Euler's, or for a latent consistency model its own.

/** Gives a function that makes normal random numbers. The same seed gives another picture than in torch. */
export function noiseFrom(seed) {
  let state = seed >>> 0;
  const uniform = () => {
    let mixed = (state = (state + 0x9e3779b9) >>> 0);
    for (const factor of [0x85ebca6b, 0xc2b2ae35]) mixed = Math.imul(mixed ^ (mixed >>> 15), factor);
    return (((mixed ^ (mixed >>> 16)) >>> 0) + 0.5) / 2 ** 32;
  };
  const normal = () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
  return (length) => Float32Array.from({ length }, normal);
}

/** The noise level of each timestep that the model was trained on. */
function trainedSigmas({ beta_schedule, beta_start, beta_end, num_train_timesteps = 1000, ...config }) {
  const power = { linear: 1, scaled_linear: 2 }[beta_schedule];
  if (!power || config.trained_betas) throw Error("This page does not know this model's noise schedule.");
  const [first, last] = [beta_start, beta_end].map((beta) => beta ** (1 / power));
  let kept = 1;
  let signals = Array.from({ length: num_train_timesteps }, (_, at) =>
    Math.sqrt((kept *= 1 - (first + ((last - first) * at) / (num_train_timesteps - 1)) ** power)),
  );
  if (config.rescale_betas_zero_snr) {
    const [most, least] = [signals[0], signals.at(-1)];
    signals = signals.map((signal) => ((signal - least) * most) / (most - least) || 2 ** -12);
  }
  return signals.map((signal) => Math.sqrt(1 - signal ** 2) / signal);
}

/** `predict` takes the scaled latents and a timestep. `isWhole` says that it takes no fractions of one. */
export async function sample(config, { steps, length, seed, isWhole, predict, report }) {
  const trained = trainedSigmas(config);
  const all = trained.length;
  const spacing = config._class_name === "LCMScheduler" ? "consistency" : (config.timestep_spacing ?? "linspace");
  const distilled = config.original_inference_steps ?? 50;
  const timestepAt = {
    leading: (at) => (steps - 1 - at) * Math.floor(all / steps) + (config.steps_offset ?? 0),
    linspace: (at) => (all - 1) * (steps > 1 ? 1 - at / (steps - 1) : 1),
    trailing: (at) => Math.round(all - (at * all) / steps) - 1,
    consistency: (at) => all - 1 - Math.floor((at * distilled) / steps) * (all / distilled),
  }[spacing];
  const timesteps = Array.from({ length: steps }, (_, at) => (isWhole ? Math.round(timestepAt(at)) : timestepAt(at)));
  const sigmas = timesteps.map((t) => trained[Math.floor(t)] * (1 - (t % 1)) + trained[Math.ceil(t)] * (t % 1));

  const noise = noiseFrom(seed);
  const spread = ["linspace", "trailing"].includes(spacing) ? sigmas[0] : Math.hypot(sigmas[0], 1);
  let latents = noise(length).map((number) => number * spread);
  for (const [at, sigma] of sigmas.entries()) {
    const scale = 1 / Math.hypot(sigma, 1);
    const predicted = await predict(latents.map((number) => number * scale), timesteps[at]);
    const clean = latents.map(
      {
        epsilon: (number, place) => number - sigma * predicted[place],
        v_prediction: (number, place) => (number * scale - sigma * predicted[place]) * scale,
        sample: (_, place) => predicted[place],
      }[config.prediction_type ?? "epsilon"],
    );
    const left = spacing === "consistency" ? noise(length) : latents.map((it, place) => (it - clean[place]) / sigma);
    latents = clean.map((number, place) => number + (sigmas[at + 1] ?? 0) * left[place]);
    report(`Step ${at + 1} of ${steps}`, (at + 1) / steps);
  }
  return latents;
}
