"""Tensor functions without parameters. Each operator has a plain reference and fused kernels."""

import os

import torch

from capsulate.ops.backend import Backend, backend_for, observe_assignments, use_backend, why_no_kernel
from capsulate.ops.convolution import convolve
from capsulate.ops.dynamic_routing import dynamic_routing
from capsulate.ops.em_layer import EM, em_in_one_pass
from capsulate.ops.em_routing import Gaussians, Moments, Votes, Window, cast_votes
from capsulate.ops.precision import exact_float32
from capsulate.ops.vectors import length, squash

if hasattr(os, "register_at_fork"):
    # The kernels share PyTorch's OpenMP threads. A forked child would wait for those for ever, so it runs on one.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
