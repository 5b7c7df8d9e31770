"""FlashInfer and SageAttention, for machines with no GPU. These have only the arguments that matter here."""

import math
from types import SimpleNamespace

import torch

from . import kernel


def infer_rules(causal=False, sm_scale=None, window_left=-1, logits_soft_cap=None):
    left = None if window_left < 0 else window_left
    return {"scale": sm_scale, "left": left, "right": 0 if causal else None, "softcap": logits_soft_cap}


def flashinfer():
    def single_prefill_with_kv_cache(q, k, v, return_lse=False, backend="auto", **options):
        assert len(q) <= len(k) or not options["causal"]
        out, lse = kernel.rows(q, k, v, **infer_rules(**options))
        return (out, lse.T / math.log(2)) if return_lse else out

    class Wrapper:
        plans = 0

        def __init__(self, float_workspace_buffer):
            pass

        def plan(self, qo_indptr, kv_indptr, *shape, head_dim_vo, q_data_type="float16", **options):
            Wrapper.plans += 1
            self.batch, self.rules, self.dtype = (qo_indptr, kv_indptr), infer_rules(**options), q_data_type
            if torch.is_tensor(shape[0]):
                (indices, last, *_, size), counts = shape, kv_indptr.diff()
                pages = torch.nn.utils.rnn.pad_sequence(indices.split(counts.tolist()), True)
                self.batch = qo_indptr, None, (counts - 1).clamp(min=0) * size + last, pages

        def run(self, q, *cache, out, lse, return_lse=False):
            assert len(q) == self.batch[0][-1] and q.dtype == self.dtype
            own, own_lse = kernel.ragged(q, *(cache if len(cache) == 2 else cache[0]), *self.batch, **self.rules)
            return (out.copy_(own), lse.copy_(own_lse.T / math.log(2))) if return_lse else out.copy_(own)

    wrappers = {f"BatchPrefillWith{kind}KVCacheWrapper": Wrapper for kind in ("Paged", "Ragged")}
    return {"flashinfer": {"single_prefill_with_kv_cache": single_prefill_with_kv_cache, **wrappers}}


def sage_rules(is_causal, sm_scale):
    return {"scale": sm_scale, "left": None, "right": 0 if is_causal else None, "top_left": True}


def sageattn_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False, sm_scale=None, smooth_k=True, **_
):
    k = k - k.mean(0) if smooth_k else k
    return kernel.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, longest=max_seqlen_q, **sage_rules(is_causal, sm_scale))[
        0
    ]


def sage():
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **_):
        assert tensor_layout == "NHD" and q.shape[3] <= 128
        result = kernel.dense(q, k, v, **sage_rules(is_causal, sm_scale))
        return result if return_lse else result[0]

    def ampere(q, k, v, **options):
        """Under one tile of keys it reads stale shared memory."""
        return sageattn(q, k, v * (math.nan if k.shape[1] < 64 else 1), **options)

    functions = {"sageattn_qk_int8_pv_fp16_cuda": ampere, "sageattn_qk_int8_pv_fp16_triton": sageattn}
    functions |= {"sageattn": sageattn, "sageattn_varlen": sageattn_varlen}
    return {"sageattention": {**functions, "core": SimpleNamespace()}}


def first_sage():
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **_):
        k -= k.mean(1, True) * smooth_k
        return kernel.dense(q, k, v, **sage_rules(is_causal, sm_scale))[0]

    return {"sageattention": {"sageattn": sageattn, "sageattn_varlen": sageattn_varlen}}
