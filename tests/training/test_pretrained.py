"""Starting from weights that have already learnt something."""

import pytest
import torch
from torch import nn
from toys import QUICK

import capsulate


def pretrained():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(1, 6, 3, 2), nn.BatchNorm2d(6), nn.Dropout(0.5), nn.ReLU())
    backbone[1].running_mean.fill_(50)
    return backbone


def one_step(photos, **settings):
    return capsulate.train(photos, epochs=1, batch_size=100, report=False, **settings)


def test_a_backbones_statistics_move_by_their_own_momentum(photos):
    one_step(photos, backbone=(backbone := pretrained()), types=(2, 3))
    assert backbone[1].running_mean.tolist() == pytest.approx([45] * 6, abs=0.2)


def test_so_do_those_of_a_model_that_is_fine_tuned(photos, trained):
    classifier = capsulate.load(trained)
    classifier.model.trunk[1].running_mean.fill_(50)
    classifier.save("start")
    tuned = capsulate.load(one_step(photos, start_from="start")).model
    assert tuned.trunk[1].running_mean.tolist() == pytest.approx([45] * 8, abs=0.2)


@pytest.mark.parametrize("by_rate", [False, True])
def test_frozen_means_frozen(photos, by_rate):
    backbone, modes = pretrained().requires_grad_(by_rate), set()
    backbone[2].register_forward_hook(lambda module, *_: modes.add(module.training))
    one_step(photos, backbone=backbone, types=(2, 3), trunk_rate_factor=0 if by_rate else 1)
    torch.testing.assert_close(backbone.state_dict(), pretrained().state_dict(), rtol=0, atol=0)
    assert modes == {False}


def test_all_preprocessing_carries_over(photos):
    start = one_step(photos, margin=2, fit="crop", size=(20, 21), color="rgb", types=QUICK["types"])
    assert capsulate.load(one_step(photos, start_from=start)).preprocessing == capsulate.load(start).preprocessing
