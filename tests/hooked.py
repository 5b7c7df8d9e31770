"""Variants that between them take each hook down each path of the kernels. Tables are exactly as large as needed."""

import math

import torch

from attnkit import Variant

HEADS, KV_HEADS, DIM = 4, 2, 64


def variants(device, sequences, longest, dim=DIM):
    def randn(*shape):
        return torch.randn(shape).to(device)

    slopes, gains = randn(HEADS).abs() / 8, randn(sequences, HEADS, dim)
    by_distance, by_key, by_query = randn(HEADS, 2 * longest), randn(sequences, longest).half(), randn(longest)
    k_gains, ids = randn(sequences, KV_HEADS, dim), (torch.rand(sequences, longest) < 12 / longest).cumsum(1).to(device)
    blocks = (torch.rand(HEADS, longest // 48 + 1, longest // 80 + 1) < 0.4).to(device)

    def shifted(x, gain, position):
        return x.roll(3) * gain.to(x.dtype) / 2 + x.mean() * (position % 3)

    return {
        "score": Variant(score=lambda s, b, h, i, j: 4 * torch.tanh(s / 4)),
        "leaning": Variant(score=lambda s, b, h, i, j: s - slopes[h] * (j - i).abs()),
        "relative": Variant(score=lambda s, b, h, i, j: s + by_distance[h, j - i + longest] * (b + 1) / 2),
        "tables": Variant(score=lambda s, b, h, i, j: s * by_query[i].sigmoid() + by_key[b, j] - (i + j) % 2),
        "band": Variant(mask=lambda b, h, i, j: (i - j < 70) & (j <= i + 3)),
        "documents": Variant(mask=lambda b, h, i, j: ids[b, i] == ids[b, j]),
        "sink tokens": Variant(mask=lambda b, h, i, j: (j < i) & ((j < 2 + h) | (i - j < 40))),
        "blocks": Variant(mask=lambda b, h, i, j: blocks[h, i // 48, j // 80]),
        "minus infinity": Variant(score=lambda s, b, h, i, j: torch.where((i + b - j) % 5 == 0, s * 2, -math.inf)),
        "vectors": Variant(
            query=lambda x, b, h, i: shifted(x, gains[b, h], i), key=lambda x, b, h, j: shifted(x, k_gains[b, h], j)
        ),
        "ending": Variant(
            state=lambda m, d, b, h, i: (m + 1, d / math.e + torch.exp(slopes[h] + by_query[i] + b - m - 1)),
            output=lambda o, b, h, i, lse: o.flip(0) * torch.sigmoid(lse - 3) + (i % 2 + b + h) / 8,
        ),
        "no softmax": Variant(
            score=lambda s, b, h, i, j: torch.relu(s + 0.5) - 0.1,
            mask=lambda b, h, i, j: j // 16 % 3 != 1,
            output=lambda o, b, h, i, lse: o / (2 + h),
            softmax=False,
        ),
    }


NAMES = list(variants("cpu", 1, 1))
