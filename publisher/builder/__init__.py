"""From a checkpoint to the checked files of each variant."""
