"""Attention layers for encoders and decoders. The projections around them are the model's."""

from .layers import CrossAttention, DecoderAttention, EncoderAttention

__all__ = ["CrossAttention", "DecoderAttention", "EncoderAttention"]
