"""The inputs on which T5's encoder is checked: prompts, through the source's own tokenizer."""

from publisher.networks.probes import CheckInputs, long_prompt_probes

CHECK_INPUTS = {
    "text_encoder": CheckInputs(
        long_prompt_probes,
        lambda source, component, probe: {"input_ids": source.tokenize(component, probe)["input_ids"]},
    )
}
