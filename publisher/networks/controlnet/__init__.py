"""ControlNet, which steers a UNet by a picture such as edges or a pose."""
