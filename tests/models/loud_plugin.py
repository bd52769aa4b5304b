"""A model as another package would offer it: one file, with public names only."""

from dataclasses import dataclass

import torch

from capsulate import Model, Options, nn, option, register_model

_POSE_SIZE = 4


@dataclass(frozen=True)
class LoudOptions(Options):
    loudness: float = option("Architecture", "Multiplies every pose", 1.0, within=(0, 11))


class Loud(Model):
    """One linear map from the pixels to the class capsules."""

    name, options_type = "loud", LoudOptions

    def __init__(self, input_shape, classes, options):
        super().__init__(input_shape, classes, options)
        self.linear = torch.nn.Linear(torch.Size(input_shape).numel(), classes * _POSE_SIZE)

    def capsules(self, images):
        poses = self.linear(self.prepare(images).flatten(1)).unflatten(1, (self.classes, _POSE_SIZE))
        poses = nn.squash(self.options.loudness * poses)
        return nn.Capsules(poses, torch.linalg.vector_norm(poses, dim=-1))

    def logits(self, images):
        return self.capsules(images).activations

    def scores(self, logits):
        return logits

    def loss(self, images, labels, epoch=0):
        return nn.margin_loss(self.logits(images), labels)


register_model("loud", Loud, recipe={"learning_rate": 0.0003})
