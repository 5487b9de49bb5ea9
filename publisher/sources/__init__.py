"""From the locations in a recipe to configs and tensors that are not yet read."""
