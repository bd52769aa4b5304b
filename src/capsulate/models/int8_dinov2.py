"""A frozen DINOv2 whose linear layers compute on bytes. The network of `transformers` is its oracle."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.int8_linear import Int8Linear, add_to, can_use_int8, values

_TOKENS_FOR_A_THREAD = 800  # at once. More are no faster, and take more memory.


def can_run_in_int8(config: Mapping[str, Any]) -> bool:
    """Return whether the network of this configuration can compute on bytes on this processor."""
    if config["model_type"] != "dinov2" or config["use_swiglu_ffn"] or config["hidden_act"] != "gelu":
        return False
    width = config["hidden_size"]
    return bool(config["qkv_bias"]) and can_use_int8(width, int(width * config["mlp_ratio"]))


class _Block(NamedTuple):
    """The layer norms' weights and the layer scales are folded into the linear layers."""

    attention_input: Int8Linear  # queries, keys and values
    attention_output: Int8Linear
    expansion: Int8Linear
    contraction: Int8Linear


class Int8Dinov2:
    """It reads images of one size. Each gets the same bits in any batch, and on any number of threads.

    Args:
        weights: By their published names.
        blank_tokens: [tokens, width], the embeddings of pixels that are all 0.
    """

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], blank_tokens: Tensor) -> None:
        self.heads, self.epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self.patch, self.blank_tokens = config["patch_size"], blank_tokens
        self.projection = weights["embeddings.patch_embeddings.projection.weight"].flatten(1).T.contiguous()
        self.blocks = [_block(weights, f"encoder.layer.{layer}.") for layer in range(config["num_hidden_layers"])]
        self.last_norm = weights["layernorm.weight"], weights["layernorm.bias"]

    def __call__(self, pixels: Tensor, inner_layer: int) -> tuple[Tensor, Tensor]:
        """Return the tokens [N, tokens, width] of the last layer and of an inner one, for normalised pixels."""
        at_once = max(1, _TOKENS_FOR_A_THREAD * torch.get_num_threads() // len(self.blank_tokens))
        last, inner = zip(*(self._forward(part, inner_layer) for part in pixels.split(at_once)), strict=True)
        return torch.cat(last), torch.cat(inner)

    def _forward(self, pixels: Tensor, inner_layer: int) -> tuple[Tensor, Tensor]:
        tokens = self._embed(pixels)
        rows, inner = tokens.flatten(0, 1), tokens
        for layer, block in enumerate(self.blocks):
            if layer == inner_layer:
                inner = tokens.clone()
            projected = values(block.attention_input(rows, self.epsilon))
            queries_keys_values = projected.view(*tokens.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(*queries_keys_values)
            add_to(rows, block.attention_output(attended.transpose(1, 2).reshape(rows.shape)))
            add_to(rows, block.contraction(block.expansion(rows, self.epsilon)))
        return F.layer_norm(tokens, tokens.shape[2:], *self.last_norm, self.epsilon), inner

    def _embed(self, pixels: Tensor) -> Tensor:
        """Each image has a product of its own, since one for the batch might round differently for another batch."""
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        tokens = self.blank_tokens.repeat(len(pixels), 1, 1)
        for own_tokens, own_patches in zip(tokens, patches, strict=True):
            own_tokens[1:] += own_patches @ self.projection
        return tokens


def _block(weights: Mapping[str, Tensor], prefix: str) -> _Block:
    def parameters(*layers: str) -> tuple[Tensor, Tensor]:
        weight = torch.cat([weights[f"{prefix}{layer}.weight"] for layer in layers])
        return weight, torch.cat([weights[f"{prefix}{layer}.bias"] for layer in layers])

    def after_norm(norm: str, *layers: str) -> Int8Linear:
        (weight, bias), (gain, shift) = parameters(*layers), parameters(norm)
        return Int8Linear.of(weight * gain, bias + weight @ shift)

    def before_scale(layer: str, layer_scale: str) -> Int8Linear:
        (weight, bias), scale = parameters(layer), weights[f"{prefix}{layer_scale}.lambda1"]
        return Int8Linear.of(weight * scale[:, None], bias * scale)

    return _Block(
        attention_input=after_norm("norm1", *(f"attention.attention.{part}" for part in ("query", "key", "value"))),
        attention_output=before_scale("attention.output.dense", "layer_scale1"),
        expansion=after_norm("norm2", "mlp.fc1"),
        contraction=before_scale("mlp.fc2", "layer_scale2"),
    )
