"""Whether a run's maps are true, on images of one dark object on white, such as plankton.

Usage: explanations.py RUN [--split val|test] [--images N]

The object is every pixel of the network's input that is darker than 240 of 255, with whatever those enclose.

Pointing asks whether a map's peak lies on the object. The image's own ink would pass that, so deletion asks more. It
whitens the 30% of the object that a map ranks first, and gives the probability that is left to the predicted class.
"""

import argparse

import numpy as np
import torch
from scipy import ndimage

import capsulate
from capsulate.data import load_splits
from capsulate.explanations.maps import explain_decoded
from capsulate.explanations.pixels import smoothed

DARKER_THAN = 240 / 255
DELETED_SHARE = 0.3
KINDS = "map", "evidence", "routed", "grad_cam"


def with_random_weights(run):
    """Return the run's classifier with every matrix and kernel drawn anew at its own spread, also in a backbone."""
    classifier = capsulate.load(run)
    with torch.no_grad():
        for parameter in classifier.model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.std().item())
    return classifier


def maps_of(classifier, pixels, labels=None):
    """Return each kind of map that the model has, as [N, H, W]."""
    explanations = list(explain_decoded(classifier, pixels, labels))
    maps = {kind: [getattr(explanation, kind) for explanation in explanations] for kind in KINDS}
    return {kind: torch.from_numpy(np.stack(found)) for kind, found in maps.items() if found[0] is not None}


def pointing(maps, objects):
    """Return the share of the peaks that lie on the object. A blank map is a miss."""
    heights, peaks = maps.flatten(1).max(1)
    hits = objects.flatten(1)[torch.arange(len(maps)), peaks] & (heights > 0)
    return hits.float().mean().item()


def probabilities_of(classifier, images):
    return classifier.calibration.probabilities(classifier.infer(images, scaled=True).logits.double())


def after_deletion(classifier, images, objects, labels, maps):
    """Return the probability of each image's label, once the part of the object that its map ranks first is gone."""
    on_object = objects.flatten(1)
    tie_breaks = 1e-6 * torch.rand(on_object.shape)
    order = torch.where(on_object, maps.flatten(1) + tie_breaks, -torch.inf).argsort(1, descending=True)
    deleted = order.argsort(1) < DELETED_SHARE * on_object.sum(1, keepdim=True)
    fading = smoothed(deleted.view_as(objects).float())[:, None]  # A sharp hole would be a feature of its own.
    return probabilities_of(classifier, images + fading * (1 - images))[torch.arange(len(images)), labels]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--images", type=int, default=400)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    classifier = capsulate.load(arguments.run)
    split = load_splits(capsulate.Run(arguments.run).manifest(None), [arguments.split])[arguments.split]
    pixels = split.at_most(arguments.images)[:]
    images = classifier.preprocessing.to_input(pixels)
    dark = (images.mean(1) < DARKER_THAN).numpy()
    objects = torch.from_numpy(np.stack([ndimage.binary_fill_holes(mask) for mask in dark]))
    probabilities = probabilities_of(classifier, images)
    labels, runners_up = probabilities.topk(2).indices.T
    print(f"{len(images)} {arguments.split} images. The object is {objects.float().mean():.1%} of an image.")

    trained = maps_of(classifier, pixels)
    untrained = maps_of(with_random_weights(arguments.run), pixels, labels)
    for kind, maps in trained.items():
        blank = int((maps.flatten(1).amax(1) == 0).sum())
        with_random = f"{pointing(untrained[kind], objects):.1%}" if kind in untrained else "no map"
        print(f"{kind}: peak on the object {pointing(maps, objects):.1%}, random weights {with_random}, {blank} blank")

    del trained["map"]  # It is one of the others.
    rankings = trained | {
        "evidence with random weights": untrained["evidence"],
        "evidence for the runner-up": maps_of(classifier, pixels, runners_up)["evidence"],
        "the ink": smoothed(1 - images.mean(1)),
    }
    print(f"Mean probability before deletion: {probabilities.amax(1).mean():.3f}")
    for name, maps in rankings.items():
        left = after_deletion(classifier, images, objects, labels, maps)
        print(f"After deletion by {name}: {left.mean():.3f} (standard error {left.std() / len(left) ** 0.5:.3f})")


if __name__ == "__main__":
    main()
