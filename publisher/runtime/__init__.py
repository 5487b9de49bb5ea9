"""Running artifacts: sessions, single graphs, and the modules that diffusers calls."""
