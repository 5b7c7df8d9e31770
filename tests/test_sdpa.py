"""The function with torch's signature, and the context that routes a model's calls to it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnkit
from attnkit.integrations import common
from attnkit.integrations.sdpa import route, scaled_dot_product_attention

DEVICE = attnkit.hardware.default_device()


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def assert_as_torch(q, k, v, mask=None, **options):
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in (q, k, v, mask) if x is not None]
    out = scaled_dot_product_attention(q, k, v, mask, **options)
    torch.testing.assert_close(out.cpu(), F.scaled_dot_product_attention(*wide, **options).float())
    return out


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 24), None, {"is_causal": True}),
        ((2, 4, 9, 16), (2, 4, 5, 16), (2, 4, 5, 16), None, {"is_causal": True, "scale": 0.7}),
        ((2, 4, 1, 16), (2, 4, 5, 16), (2, 4, 5, 16), None, {"is_causal": True}),
        ((2, 6, 5, 16), (2, 2, 9, 16), (2, 2, 9, 16), (5, 9), {"enable_gqa": True}),
        ((2, 6, 5, 16), (2, 2, 9, 16), (2, 3, 9, 16), (2, 1, 1, 9), {"enable_gqa": True}),
        ((2, 6, 5, 16), (1, 1, 9, 16), (2, 6, 9, 16), (6, 5, 9), {}),
        ((1, 1, 5, 16), (3, 2, 9, 16), (3, 2, 9, 16), (5, 1), {}),
        ((5, 16), (9, 16), (9, 8), (5, 9), {}),
        ((3, 5, 16), (3, 9, 16), (3, 9, 8), (3, 1, 9), {}),
        ((2, 3, 2, 5, 16), (2, 1, 2, 9, 16), (2, 3, 2, 9, 8), (3, 1, 5, 9), {}),
        ((2, 3, 2, 5, 16), (2, 9, 16), (9, 8), (1, 1, 2, 5, 9), {}),
        ((0, 2, 5, 16), (0, 2, 9, 16), (0, 2, 9, 16), None, {}),
    ],
    ids=str,
)
def test_it_means_what_torch_does(q, k, v, mask, options):
    inputs = randn(*q), randn(*k), randn(*v)
    for given in [None] if mask is None else [randn(*mask), randn(*mask) > -0.5]:
        assert_as_torch(*inputs, given, **options)


@pytest.mark.outside
@pytest.mark.parametrize("q_len", [1, 150])
def test_each_back_end_with_heads_first(run, q_len):
    q, k, v = run.dense(q_len, 170, 2, heads=4, kv_heads=2)
    run.settled(q, k, v)
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, backend=run.backend)
    run.assert_right(out.transpose(1, 2), None, q, k, v, return_lse=False)


def test_inputs_that_require_grad():
    q, k, v = randn(3, 2, 4, 5, 16).requires_grad_()
    with pytest.raises(RuntimeError, match="forward only"):
        assert_as_torch(q, k, v).sum().backward()


def test_the_result_is_laid_out_as_the_query_is():
    assert assert_as_torch(*randn(3, 2, 4, 5, 16)).is_contiguous()
    assert assert_as_torch(*randn(3, 2, 5, 4, 16).transpose(2, 3)).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_torchs_causal_biases(bias, diagonal):
    q, (k, v) = randn(1, 2, 3, 16), randn(2, 1, 2, 7, 16)
    want = assert_as_torch(q, k, v, torch.ones(3, 7, dtype=torch.bool, device=DEVICE).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, bias(3, 7)), want)


def test_autocast():
    q, k, v = randn(3, 1, 2, 5, 16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = scaled_dot_product_attention(q, k, v.bfloat16())
    assert torch.equal(out, scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_a_bias_is_copied_into_aligned_rows_but_not_expanded(dtype):
    given = (randn(1, 9, 11, 3) > 0).to(dtype).permute(0, 3, 1, 2).expand(4, -1, -1, -1)
    copy = common._aligned(given)
    assert torch.equal(copy, given[:1]) and copy.stride()[2:] == (16, 1)
    assert common._aligned(copy).data_ptr() == copy.data_ptr()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
        ({"window": (1, 0)}, TypeError, "unknown setting 'window'"),
        ({"precision": "fp4"}, ValueError, "precision"),
        ({"key": torch.ones(1, 2, 5, 8), "value": torch.ones(1, 2, 5, 8)}, ValueError, "enable_gqa=True"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, TypeError, "bool or float"),
        ({"value": None}, TypeError, "value must be a torch.Tensor"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**dict.fromkeys(["query", "key", "value"], torch.ones(1, 4, 5, 8)) | arguments)


def test_route_catches_a_function_that_was_imported_before_and_ends_with_its_block(calls):
    imported, (q, k, v) = F.scaled_dot_product_attention, randn(3, 1, 2, 5, 16)
    with pytest.raises(KeyError), route(batch_invariant=True) as routed:
        out = imported(q, k, value=v, is_causal=True)
        raise KeyError
    torch.testing.assert_close(out, imported(q, k, v, is_causal=True))
    assert routed.calls == len(calls) == 1 and calls[0]["batch_invariant"]


def test_route_leaves_to_torch_what_attnkit_has_no_kernel_for(calls):
    q, k, v = randn(3, 1, 1, 3, 640)
    with route():
        out = F.scaled_dot_product_attention(q, k, v)
    assert torch.equal(out, F.scaled_dot_product_attention(q, k, v)) and not calls


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_route_reaches_into_torchs_own_transformer(calls, compiled):
    model = torch.nn.TransformerDecoderLayer(32, 4, 16, batch_first=True).to(DEVICE).eval()
    inputs, padding = (randn(2, 5, 32), randn(2, 7, 32)), randn(2, 7) > 1

    def forward():
        with route():
            return model(*inputs, memory_key_padding_mask=padding)

    out = (torch.compile(forward, backend="eager") if compiled else forward)()
    torch.testing.assert_close(out, model(*inputs, memory_key_padding_mask=padding))
    assert len(calls) == 2
