"""The inputs on which a VAE is checked: pictures, and the latents that its own encoder makes of them."""

from publisher.networks.probes import CheckInputs, picture_probes, pictures_for

CHECK_INPUTS = {
    "encoder": CheckInputs(
        picture_probes,
        lambda source, component, probe: {"sample": pictures_for(source, probe)},
        takes="pixels",
    ),
    "decoder": CheckInputs(
        picture_probes,
        lambda source, component, probe: {"latent_sample": source.latents(probe)},
        fed_by=("encoder",),
        takes="latents",
    ),
}
