"""What a FlashAttention-like kernel does, with the habits that our contract forbids."""

import math

import torch

TILE = 16


def rows(q, k, v, scale, left, right, softcap=0.0, slopes=None, empty=-math.inf, shift=False, top_left=False):
    """One sequence, as [token, head, item]. A distance of None is unbounded."""
    assert all(x.stride(-1) == 1 and x.dtype == q.dtype for x in (q, k, v))
    group, dtype = q.shape[1] // k.shape[1], q.dtype
    q, k, v = (x.double().transpose(0, 1) for x in (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))
    s = q @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)
    s = softcap * (s / softcap).tanh() if softcap else s
    key = torch.arange(k.shape[1], device=q.device)
    ahead = key - torch.arange(q.shape[1], device=q.device)[:, None] - (0 if top_left else k.shape[1] - q.shape[1])
    if slopes is not None:
        assert slopes.dtype == torch.float32 and slopes.shape == q.shape[:1]
        s = s + slopes[:, None, None] * (key if shift else -ahead.abs())
    seen = (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))
    s, sees = s.masked_fill(~seen, -math.inf), seen.any(1)
    out = s.softmax(2).where(sees[:, None], 0) @ v
    return out.transpose(0, 1).to(dtype), s.logsumexp(2).where(sees, empty).float()


def dense(q, k, v, slopes=None, **rules):
    slopes = [None] * len(q) if slopes is None else slopes.expand(len(q), -1)
    results = (rows(*x, slopes=own, **rules) for *x, own in zip(q, k, v, slopes, strict=True))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def ragged(q, k, v, cu_q, cu_k=None, lens=None, pages=None, longest=None, **rules):
    """It reads whole tiles of V, past a sequence's end too, and writes no row outside its grid."""
    assert all(x.dtype == torch.int32 and x.stride(-1) == 1 for x in (cu_q, cu_k, lens, pages) if x is not None)
    out, lse = q.new_full((*q.shape[:2], v.shape[-1]), 7.0), torch.full(q.shape[1::-1], 7.0, device=q.device)
    lens = cu_k.diff() if lens is None else lens
    for i, (start, stop, length) in enumerate(zip(cu_q[:-1].tolist(), cu_q[1:].tolist(), lens.tolist(), strict=True)):
        if pages is None:
            keys, values = k[cu_k[i] :], v[cu_k[i] :]
        else:
            assert ((pages[i] >= 0) & (pages[i] < len(k))).all()
            keys, values = (x[pages[i].long()].flatten(0, 1) for x in (k, v))
        own, own_lse = rows(q[start:stop], keys[:length], values[:length], **rules)
        own += (0 * values[length : -(-length // TILE) * TILE].float()).sum()
        stop = min(stop, start + (stop if longest is None else longest))
        out[start:stop], lse[:, start:stop] = own[: stop - start], own_lse[:, : stop - start]
    return out, lse
