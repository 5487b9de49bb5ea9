"""The inputs on which Qwen3 is checked: prompts, through the source's own chat template and tokenizer."""

from publisher.networks.probes import CheckInputs, long_prompt_probes

CHECK_INPUTS = {
    "text_encoder": CheckInputs(
        long_prompt_probes, lambda source, component, probe: source.tokenize(component, probe)
    )
}
