"""A training step of each vector model against its description, in float64 and with none of our layers."""

import pytest
import torch
from torch.nn import functional as F
from toys import small_model

from capsulate.models.blocks import DenseBlock

CLASSES = 4


def squash(vectors):
    squared = vectors.square().sum(-1, keepdim=True)
    return vectors * squared / (1 + squared) / (squared + 1e-7).sqrt()


def capsules(maps):
    """[N, 8 * types, H, W] to [N, H * W * types, 8]."""
    return squash(maps.movedim(1, -1).reshape(len(maps), -1, 8))


def routed(children, weight):
    votes = torch.einsum("ijdk,nik->nijd", weight, children)
    logits = torch.zeros_like(votes[..., :1])
    for _ in range(3):
        parents = squash((logits.softmax(2) * votes).sum(1))
        logits = logits + (votes * parents[:, None]).sum(-1, keepdim=True)
    return parents


class Described:
    """Each method that bears a model's name gives its heads."""

    def __init__(self, model):
        self.weights = {key: each.detach().double().requires_grad_() for key, each in model.named_parameters()}
        self.depth = getattr(model.options, "trunk_depth", None)

    def of(self, layer):
        return self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias")

    def norm(self, layer, maps):
        return F.batch_norm(maps, None, None, *self.of(layer), training=True)

    def convolution(self, layer, maps):
        return F.conv2d(self.norm(f"{layer}.0", maps).relu(), *self.of(f"{layer}.2"), padding=1)

    def dense_block(self, block, images):
        maps = [images]
        for index in range(self.depth):
            maps.append(self.convolution(f"{block}.layers.{index}", torch.cat(maps, 1)))
        return self.norm(f"{block}.norm", torch.cat(maps, 1))

    def one_head(self, maps):
        return [routed(capsules(F.conv2d(maps, *self.of("primary"), stride=2)), self.weights["head.weight"])]

    def capsnet(self, images):
        return self.one_head(F.conv2d(images, *self.of("trunk.0")).relu())

    def residual_capsnet(self, images):
        maps, pairs = F.conv2d(images, *self.of("trunk.0"), padding=1), self.depth // 2
        for pair in range(1, pairs + 1):
            maps = maps + self.convolution(f"trunk.{pair}.1", self.convolution(f"trunk.{pair}.0", maps))
        return self.one_head(self.norm(f"trunk.{pairs + 2}", self.convolution(f"trunk.{pairs + 1}", maps)))

    def dcnet(self, images):
        return self.one_head(self.dense_block("trunk", images))

    def dcnet_plus_plus(self, images):
        maps, children = images, []
        for level in "levels.0", "levels.1", "levels.2":
            primary = F.conv2d(self.dense_block(f"{level}.block", maps), *self.of(f"{level}.primary"), stride=2)
            children.append(capsules(primary))
            maps = primary.relu()
        children.append(torch.cat(children, 1))
        return [routed(each, self.weights[f"head.{index}.weight"]) for index, each in enumerate(children)]

    def loss(self, heads, labels, target):
        is_true, lengths = F.one_hot(labels, heads[0].shape[1]), torch.stack([each.norm(dim=-1) for each in heads])
        margins = is_true * (0.9 - lengths).relu() ** 2 + 0.5 * (1 - is_true) * (lengths - 0.1).relu() ** 2
        hidden = F.linear((torch.cat(heads, -1) * is_true[..., None]).flatten(1), *self.of("decoder.first")).relu()
        if "decoder.second.weight" in self.weights:
            hidden = torch.cat([hidden, F.linear(hidden, *self.of("decoder.second")).relu()], 1)
        drawn = F.linear(F.linear(hidden, *self.of("decoder.wide")).relu(), *self.of("decoder.pixels")).sigmoid()
        return (margins.sum() + 0.0005 * (drawn - target.flatten(1)).square().sum()) / len(labels)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "description", "options"),
    [
        ("capsnet", Described.capsnet, {}),
        ("residual-capsnet", Described.residual_capsnet, {"trunk_depth": 4}),
        ("dcnet", Described.dcnet, {"trunk_depth": 3}),
        ("dcnet++", Described.dcnet_plus_plus, {"trunk_depth": 2}),
    ],
)
def test_the_scores_the_loss_and_every_gradient(name, description, options, channels):
    model = small_model(name, (channels, 28, 30), CLASSES, standardize="none", **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # so that no scale is 1, and no bias 0
    images = torch.rand(28, channels, 28, 30)  # enough for the Toom-Cook convolution
    labels, described = torch.arange(len(images)) % CLASSES, Described(model)

    heads = description(described, images.double())
    target = images.mean(1) if name == "dcnet++" else images
    expected, loss = described.loss(heads, labels, target), model.loss(images, labels)
    (expected + loss).backward()

    torch.testing.assert_close(model(images), torch.cat(heads, -1).norm(dim=-1).float(), atol=1e-4, rtol=1e-4)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for key, parameter in model.named_parameters():
        exact = described.weights[key].grad
        assert (parameter.grad - exact).norm() < 1e-2 * exact.norm() + 1e-6, key  # a later norm may cancel a scale


def test_a_dense_block_stays_in_bfloat16_under_autocast():
    block, images = DenseBlock(3, 8, 3), torch.rand(4, 3, 9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        halved = block(images)
    assert halved.dtype == torch.bfloat16
    torch.testing.assert_close(halved.float(), block(images), atol=0.1, rtol=0.02)
