"""Attention as its definition reads, one sequence at a time. Shares no code with the product."""

import math

import torch


def each(hook, *arguments):
    """Call a hook on every element. An argument is a tensor, and a letter for each axis of it that runs over a grid."""
    axes = sorted({axis for _, own in arguments for axis in own})
    for axis in reversed(axes):
        hook = torch.vmap(hook, tuple(0 if axis in own else None for _, own in arguments))
    return hook(*(x for x, _ in arguments))


def attend(q, k, v, sequence, offset, dtype, scale, causal, window, softcap, sinks, variant, bias, mask):
    """q, k, v are [tokens, heads, dim]; bias and mask are [heads, queries, keys]."""
    ratio, hooks = q.shape[1] // k.shape[1], vars(variant) if variant else {}
    b, h = (torch.tensor(sequence, device=q.device), ""), (torch.arange(q.shape[1], device=q.device), "h")
    i, j = (torch.arange(len(q), device=q.device) + offset, "i"), (torch.arange(len(k), device=q.device), "j")
    scored = len(q) and len(k)
    if scored and hooks.get("query"):
        q = each(hooks["query"], (q.to(dtype).transpose(0, 1), "hi"), b, h, i).transpose(0, 1)
    if scored and hooks.get("key"):
        k = each(hooks["key"], (k.to(dtype).transpose(0, 1), "hj"), b, (h[0][: k.shape[1]], "h"), j).transpose(0, 1)
    q, k, v = (x.to(dtype).transpose(0, 1) for x in (q, k.repeat_interleave(ratio, 1), v.repeat_interleave(ratio, 1)))
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if bias is not None:
        s = s + bias.to(torch.promote_types(dtype, bias.dtype))
    if scored and hooks.get("score"):
        s = each(hooks["score"], (s, "hij"), b, h, i, j)
    distance = torch.arange(q.shape[1], device=q.device)[:, None] + offset - torch.arange(k.shape[1], device=q.device)
    seen = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    left, right = window or (None, None)
    if left not in (None, -1):
        seen = seen & (distance <= left)
    if right not in (None, -1):
        seen = seen & (-distance <= right)
    if mask is not None:
        seen = seen & mask
    if scored and hooks.get("mask"):
        seen = seen & each(hooks["mask"], b, h, i, j)
    weights, lse = softmax(s, seen, sinks) if hooks.get("softmax", True) else (s.masked_fill(~seen, 0), s.sum(-1))
    out = weights.to(dtype) @ v
    if len(out[0]) and hooks.get("state"):
        m = lse.nan_to_num(neginf=0) - 1
        new_m, new_d = each(hooks["state"], (m, "hi"), ((lse - m).exp(), "hi"), b, h, i)
        out, lse = out * (lse - new_m - new_d.log()).exp().nan_to_num()[..., None], new_m + new_d.log()
    if len(out[0]) and hooks.get("output"):
        out = each(hooks["output"], (out, "hi"), b, h, i, (lse, "hi"))
    return out.transpose(0, 1), lse


def softmax(s, seen, sinks):
    s = s.masked_fill(~seen, -math.inf)
    sink = torch.full(s.shape[:1], -math.inf, device=s.device) if sinks is None else sinks
    s = torch.cat([s, sink.to(s.dtype)[:, None, None].expand(-1, s.shape[1], 1)], -1)
    keyless = (s == -math.inf).all(-1, keepdim=True)
    return s.softmax(-1).masked_fill(keyless, 0)[..., :-1], s.logsumexp(-1)


def tokens_kept(blocks, sequence, q_len, kv_len):
    kept = blocks.mask.view((1,) * (4 - blocks.mask.ndim) + blocks.mask.shape)
    kept, sizes = kept[sequence % len(kept)], torch.tensor(blocks.block_size).expand(2).tolist()
    for axis, size, length in zip((1, 2), sizes, (q_len, kv_len), strict=True):
        kept = kept.repeat_interleave(size, axis).narrow(axis, 0, length) if kept.shape[axis] > 1 else kept
    return kept


def reference(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, q_lens=None, kv_lens=None, dtype=torch.float64, **options):
    """(out, lse) of a dense or packed call. With another `dtype`, what plain torch gets in that precision."""
    packed, sinks = cu_seqlens_q is not None, options.get("sinks")
    if packed:
        q, k, v = q[None], k[None], v[None]
    batch, q_size, heads, _ = q.shape
    out = torch.zeros(batch, q_size, heads, v.shape[-1], dtype=torch.float64, device=q.device)
    lse = torch.full((batch, heads, q_size), -math.inf, dtype=torch.float64, device=q.device)
    if sinks is not None:
        lse[:] = sinks[:, None]
    for i in range(len(cu_seqlens_q) - 1 if packed else batch):
        if packed:
            b, (q0, q1), (k0, k1) = 0, cu_seqlens_q[i : i + 2].tolist(), cu_seqlens_k[i : i + 2].tolist()
        else:
            b, q0, k0 = i, 0, 0
            q1 = q_size if q_lens is None else int(q_lens[i])
            k1 = k.shape[1] if kv_lens is None else int(kv_lens[i])
        pairwise = []
        for x in (options.get("bias"), options.get("mask")):
            if x is not None and packed:
                x = x.expand(q_size, heads, max(x.shape[-1], k1 - k0))[q0:q1, :, : k1 - k0].transpose(0, 1)
            elif x is not None:
                x = x.expand(batch, heads, q_size, k.shape[1])[b, :, :q1, :k1]
            pairwise.append(x)
        if (blocks := options.get("sparsity")) is not None:
            kept = tokens_kept(blocks, i, q1 - q0, k1 - k0)
            pairwise[1] = kept if pairwise[1] is None else pairwise[1] & kept
        offset = options.get("q_offset")
        if offset is None:
            offset = (k1 - k0) - (q1 - q0)
        elif torch.is_tensor(offset):
            offset = int(offset[i] if offset.ndim else offset)
        rules = (options.get(name) for name in ("scale", "causal", "window", "softcap", "sinks", "variant"))
        out[b, q0:q1], lse[b, :, q0:q1] = attend(
            q[b, q0:q1], k[b, k0:k1], v[b, k0:k1], i, offset, dtype, *rules, *pairwise
        )
    return (out[0], lse[0]) if packed else (out, lse)
