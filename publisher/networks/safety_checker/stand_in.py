"""The safety checker's graph in a pipeline."""

import torch

from publisher.networks.graph_module import GraphModule


class SafetyChecker(GraphModule):
    def forward(self, clip_input: torch.Tensor, images: torch.Tensor) -> tuple[torch.Tensor, list[bool]]:
        outputs = self.run("safety_checker", clip_input=clip_input, images=images.permute(0, 2, 3, 1))
        flagged = outputs["has_nsfw_concepts"].bool()
        # The graph's own copy of the pictures may have been rounded to fp16.
        return images.masked_fill(flagged[:, None, None, None], 0), flagged.tolist()


STAND_IN = SafetyChecker
