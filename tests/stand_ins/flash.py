"""FlashAttention 2.8, 3 and 4, and AITER."""

import math

import torch

from . import kernel

# fmt: off


def second_rules(q, keys, scale, causal, window, softcap=0.0):
    """A window as wide as the keys is dropped, and one that is open on one side is closed at that width."""
    assert q.dtype.itemsize == 2 and q.shape[-1] <= 256
    left, right = (-1 if side >= keys else side for side in window[:2])
    right = 0 if causal else right
    triangle = left < 0 and right == 0
    widest = None if max(left, right) < 0 else keys
    sides = {"left": widest if left < 0 else left, "right": widest if right < 0 else right}
    return dict(sides, scale=scale, softcap=softcap, shift=triangle, empty=math.inf)


def second():
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False,
    ):
        assert q.shape[3] == v.shape[3]
        rules = second_rules(q, k.shape[1], softmax_scale, causal, window_size, softcap)
        out, lse = kernel.dense(q, k, v, alibi_slopes, **rules)
        return (out, lse, None) if return_attn_probs else out

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):
        assert block_table is None or k.shape[1] % 256 == 0
        assert max_seqlen_q != 1 or (cu_seqlens_q.diff() == 1).all()
        rules = second_rules(q, max_seqlen_k, softmax_scale, causal, window_size, softcap)
        out, lse = kernel.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, None, block_table, max_seqlen_q, **rules)
        return (out, lse, None) if return_attn_probs else out

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None,
        cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
    ):
        assert k_cache.shape[1] % 256 == 0
        keys = block_table.shape[1] * k_cache.shape[1]
        rules = second_rules(q, keys, softmax_scale, causal, window_size, softcap)
        cu = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
        out, lse = kernel.ragged(q.flatten(0, 1), k_cache, v_cache, cu, None, cache_seqlens, block_table, **rules)
        out, lse = out.view(q.shape), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
        return (out, lse) if return_softmax_lse else out

    return {"flash_attn.flash_attn_interface": locals()}


def third(name="flash_attn", operators="flash_attn_3", left_out=()):
    def fwd(
        q, k, v, k_new=None, v_new=None, q_v=None, out=None, cu_seqlens_q=None, cu_seqlens_k=None,
        cu_seqlens_k_new=None, seqused_q=None, seqused_k=None, max_seqlen_q=None, max_seqlen_k=None, page_table=None,
        kv_batch_idx=None, leftpad_k=None, rotary_cos=None, rotary_sin=None, seqlens_rotary=None, q_descale=None,
        k_descale=None, v_descale=None, softmax_scale=None, is_causal=False, window_size_left=-1, window_size_right=-1,
        attention_chunk=0, softcap=0.0, is_rotary_interleaved=False, scheduler_metadata=None, num_splits=0,
        pack_gqa=None, sm_margin=0,
    ):
        left, right = (None if side < 0 else side for side in (window_size_left, window_size_right))
        used = {"FP16": q.dtype != torch.bfloat16, "LOCAL": {left, right} != {None}, "PAGEDKV": page_table is not None}
        assert not any(used[flag] for flag in left_out) and (page_table is None or cu_seqlens_k is None)
        rules = {"scale": softmax_scale, "left": left, "right": 0 if is_causal else right, "softcap": softcap}
        if cu_seqlens_q is None:
            own, lse = kernel.dense(q, k, v, **rules)
        else:
            own, lse = kernel.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, max_seqlen_q, **rules)
        assert out is None or out.shape == own.shape
        return own if out is None else out.copy_(own), lse, None, None

    flags = {f"FLASHATTENTION_DISABLE_{flag}": flag in left_out for flag in ("FP16", "LOCAL", "PAGEDKV", "SPLIT")}
    modules = {f"{name}_interface": {}, f"{name}_config": {"CONFIG": {"build_flags": flags}}}
    return modules | {f"torch.ops.{operators}": {"fwd": fwd}}


def third_forward_only():
    return third("fa3_fwd", "fa3_fwd", ("FP16", "LOCAL", "PAGEDKV"))


def fourth():
    def rules(scale, causal, window, softcap):
        """A negative side is a distance, unless the two add up to less than 0."""
        left, right = window[0], 0 if causal else window[1]
        if None not in (left, right) and left + right < 0:
            left = right = None
        return {"scale": scale, "left": left, "right": right, "softcap": softcap}

    def flash_attn_func(
        q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
        learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, score_mod=None,
        score_mod_bwd=None, mask_mod=None, aux_tensors=None, aux_scalars=None, block_sparse_tensors=None,
        block_sparse_tensors_bwd=None, return_lse=False,
    ):
        out, lse = kernel.dense(q, k, v, **rules(softmax_scale, causal, window_size, softcap))
        return out, lse if return_lse else None

    def flash_attn_varlen_func(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, min_seqlen_k=None,
        seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None, softmax_scale=None, causal=False,
        window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        score_mod=None, score_mod_bwd=None, mask_mod=None, block_sparse_tensors=None, aux_tensors=None,
        aux_scalars=None, return_lse=False, scheduler_metadata=None, seqlen_k_per_split=None,
        disable_scheduler_metadata=False,
    ):
        assert qv is None and (page_table is None or cu_seqlens_k is None)
        own = rules(softmax_scale, causal, window_size, softcap)
        out, lse = kernel.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, max_seqlen_q, **own)
        return out, lse if return_lse else None

    return {"flash_attn.cute": {x.__name__: x for x in (flash_attn_func, flash_attn_varlen_func)}}


def aiter():
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), bias=None, alibi_slopes=None,
        deterministic=True, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1, cu_seqlens_q=None,
        cu_seqlens_kv=None, sink_ptr=None, num_splits=0,
    ):
        result = kernel.dense(q, k, v, alibi_slopes, **second_rules(q, k.shape[1], softmax_scale, causal, window_size))
        return result if return_lse else result[0]

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
        softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None, alibi_slopes=None,
        deterministic=False, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1, block_table=None, out=None,
        cu_seqlens_q_padded=None, cu_seqlens_k_padded=None, sink_ptr=None,
    ):
        assert block_table is None or k.shape[1] % 128 == 0
        rules = second_rules(q, max_seqlen_k, softmax_scale, causal, window_size, logits_soft_cap)
        result = kernel.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, None, block_table, max_seqlen_q, **rules)
        return result if return_lse else result[0]

    return {"aiter.ops.mha": locals()}
