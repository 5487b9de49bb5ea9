"""How to recognise the official files. The shapes of their tensors cannot tell some families apart."""

FAMILY_BY_SHA256 = {
    "fe4efff1e174c627256e44ec2991ba279b3816e364b49f9be2abc0b3ff3f8556": "sd14",
    "6ce0161689b3853acaa03779ec93eafe75a02f4ced659bee03f50797806fa2fa": "sd15",
    "1a189f0be69d6106a48548e7626207dddd7042a418dbf372cefd05e0cdba61b6": "sd15",
    "cc6cb27103417325ff94f52b7a5d2dde45a7515b25c255d8e396c90014281516": "sd15",
    "e1441589a6f3c5a53f5f54d0975a18a7feb7cdf0b0dee276dfc3331ae376a053": "sd15",
    "c6bbc15e3224e6973459ba78de4998b80b50112b0ae5b5c67113d56b4e366b19": "sd15-inpaint",
    "dcd690123cfc64383981a31d955694f6acf2072a80537fdb612c8e58ec87a8ac": "sd21",
    "df955bdf6b682338ea9b55dfc0d8f3475aadf4836e204893d28b82355e0956d2": "sd21-base",
    "31e35c80fc4829d14f90153f4c74cd59c90b779f6afe05a74cd6120b893f7e5b": "sdxl-base",
    "7440042bbdc8a24813002c09b6b69b64dc90fded4472613437b7f55f9b7d9c5f": "sdxl-refiner",
}

# The 16 weights of this layer tell the two latent spaces apart, which have the same tensors otherwise.
# They are from stabilityai/sd-vae-ft-mse and stabilityai/sdxl-vae.
POST_QUANT_CONV = {
    "sd15": (
        *(-0.3498, -0.2809, 0.0461, 0.3886, -0.0985, -0.0287, 0.0560, -0.3392),
        *(-0.2296, -0.0335, -0.4709, 0.2598, 0.2515, -0.2746, -0.0686, -0.2167),
    ),
    "sdxl-base": (
        *(-0.3021, -0.4248, 0.1448, 0.3891, -0.2475, 0.0104, 0.1011, -0.4422),
        *(-0.2848, -0.0360, -0.5921, 0.1514, 0.3191, -0.4417, -0.2182, -0.2157),
    ),
}
