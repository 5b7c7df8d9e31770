"""Gaudi's FusedSDPA, the operator under it, and vllm-gaudi's `flat_pa`."""

import functools
import math

import torch

# fmt: off


@functools.cache
def operator():
    @torch.library.custom_op("hpu::sdpa_recomp_fwd", mutates_args=())
    def sdpa_recomp_fwd(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, dropout_p: float, scale: float,
        is_causal: bool, requires_backward: bool, softmax_mode: str, valid: torch.Tensor | None, side: str,
    ) -> list[torch.Tensor]:
        """Padding rows, and rows with no key, hold NaN."""
        assert softmax_mode in ("none", "fast") or (softmax_mode, q.dtype) == ("fp32", torch.bfloat16)
        assert not is_causal or (mask is None and q.shape[-2] == k.shape[-2])
        assert mask is None or (mask.dtype, mask.ndim) == (q.dtype, q.ndim)
        s = q.double() @ k.double().mT * scale + (0 if mask is None else mask)
        key = torch.arange(k.shape[-2], device=q.device)
        if is_causal:
            s = s.masked_fill(key > key[:, None], -math.inf)
        if valid is not None:
            real = (key if side == "right" else key.flip(0)) < valid.view(-1, *[1] * (q.ndim - 1))
            s = s.masked_fill(~(real & real.mT), -math.inf)
        top = s.amax(-1, True).float()
        inverse = 1 / (s - top).exp().sum(-1, True)
        return [((s - top).exp() * inverse @ v.double()).to(q.dtype), top, inverse.float(), torch.zeros(1)]

    return sdpa_recomp_fwd


def is_gqa(q, k):
    return k.shape[1] not in (1, q.shape[1])


def gqa_input_reshape_fwd(q, k, v, attention_mask):
    q, k, v = (x.unflatten(1, (k.shape[1], -1)) for x in (q, k, v))
    if attention_mask is not None:
        attention_mask = attention_mask.unflatten(1, q.shape[1:3] if attention_mask.shape[1] > 1 else (1, 1))
    return q, k, v, attention_mask


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, softmax_mode="None",
        recompute_mode=None, valid_seq_len=None, seq_padding_type="left", return_dropout_mask=False,
        return_attn_probs=False,
    ):
        assert valid_seq_len is None or (is_causal and attn_mask is None and not q.requires_grad)
        inputs = gqa_input_reshape_fwd(q, k, v, attn_mask) if is_gqa(q, k) else (q, k, v, attn_mask)
        out = operator()(*inputs, dropout_p, scale, is_causal, False, softmax_mode, valid_seq_len, seq_padding_type)[0]
        return out.flatten(1, -3)


def flat_pa(
    query, key_cache, value_cache, block_list, block_mapping, block_bias, block_groups, block_size, scale, matmul_qk_op,
    position_bias, matmul_av_op, batch2block_matmul_op, block2batch_matmul_op, keys_fetch_func, values_fetch_func,
    sinks, k_scales, v_scales, **ignored_args,
):
    """Each block has a softmax of its own, so one whose bias is all -inf gives NaN."""
    (requests, _, _), (_, kv_heads, dim), blocks = query.shape, key_cache.shape, len(block_list)
    q = batch2block_matmul_op(block_mapping, query.view(requests, -1)).view(blocks, kv_heads, -1, dim)
    k, v = (
        fetch(x.unflatten(0, (-1, block_size)), blocks=block_list).transpose(1, 2).double()
        for fetch, x in ((keys_fetch_func, key_cache), (values_fetch_func, value_cache))
    )
    s = matmul_qk_op(q.double() * scale, k.mT) + block_bias[:, None, None]
    own = s.logsumexp(3, True)
    whole = torch.stack([own[block_groups == request].logsumexp(0) for request in range(requests)])
    shares = matmul_av_op(s.softmax(3), v) * (own - whole[block_groups]).exp()
    return block2batch_matmul_op(block_mapping.t(), shares.view(blocks, -1)).view(requests, -1, dim).to(query.dtype)


def modules():
    operator()
    return {
        "habana_frameworks.torch.hpex.kernels": {"FusedSDPA": FusedSDPA},
        "habana_frameworks.torch.hpex.kernels.FusedSDPA": {x.__name__: x for x in (is_gqa, gqa_input_reshape_fwd)},
        "vllm_gaudi.extension.ops": {"flat_pa": flat_pa},
    }
