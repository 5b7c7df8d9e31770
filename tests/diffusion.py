"""Tiny random diffusion transformers, each with its inputs and the attention calls of a forward pass."""

import diffusers
import torch


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
    model = diffusers.WanTransformer3DModel(num_attention_heads=4, attention_head_dim=24, **sizes)
    inputs = {"hidden_states": torch.randn(2, 4, 3, 8, 8), "encoder_hidden_states": torch.randn(2, 12, 16)}
    return model.eval(), {**inputs, "timestep": torch.tensor([1, 500])}, 4


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=4, attention_head_dim=16, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 24, 4), "encoder_hidden_states": torch.randn(2, 12, 16)}
    inputs |= {"img_ids": torch.randn(24, 3), "txt_ids": torch.zeros(12, 3), "pooled_projections": torch.randn(2, 16)}
    return model.eval(), {**inputs, "timestep": torch.tensor([0.1, 0.5])}, 2


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([1, 500])}
    return diffusers.DiTTransformer2DModel(**sizes).eval(), {**inputs, "class_labels": torch.tensor([3, 7])}, 2
