import itertools
import math

import pytest
import torch
from harness import assert_right, assert_rows

import attnkit


@pytest.fixture(params=["torch", "kernel"])
def merge(request):
    """The public call, on the CPU and on a GPU. Without a GPU, the kernel is called in the interpreter."""
    if request.param == "torch":
        return attnkit.merge
    if torch.cuda.is_available():
        return lambda parts: tuple(x.cpu() for x in attnkit.merge([(out.cuda(), lse.cuda()) for out, lse in parts]))
    pytest.importorskip("triton")
    return lambda parts: attnkit.partial._fused(*attnkit.partial._outputs(*zip(*parts, strict=True)), parts)


def part(value, lse, dtype=torch.float16):
    return torch.full((1, 2, 3, 8), value, dtype=dtype), torch.full((1, 3, 2), float(lse))


def test_a_far_larger_lse_wins(merge):
    for parts in ([part(1, 0), part(3, 200)], [part(3, 200), part(1, 0)]):
        out, lse = merge(parts)
        assert (out == 3).all() and (lse == 200).all()


def test_an_empty_part_is_the_identity_whatever_its_output_holds(merge):
    full, empty = (torch.randn(1, 2, 3, 8).half(), torch.randn(1, 3, 2)), part(math.nan, -math.inf)
    for parts in ([empty, full], [full, empty], [empty, empty, full], [full]):
        assert all(map(torch.equal, merge(parts), full))
    assert all(map(torch.equal, merge([empty, empty]), part(0, -math.inf)))


def test_mixed_dtypes_and_strides(merge):
    running = torch.randn(3, 5, 200).transpose(0, 1), torch.randn(5, 3).T
    new = torch.randn(5, 3, 200).half(), torch.randn(3, 5)
    out, lse = merge([running, new])
    share = torch.sigmoid(running[1] - new[1]).T[..., None]
    torch.testing.assert_close(out, running[0] * share + new[0].float() * (1 - share))
    torch.testing.assert_close(lse, torch.logaddexp(running[1], new[1]))


def test_unequal_parts_weigh_by_their_keys(run):
    q, k, v = run.ramp(1, 4)
    v[:, :1], v[:, 1:] = 0, 4
    assert_rows(attnkit.merge([run(q, k[:, :1], v[:, :1]), run(q, k[:, 1:], v[:, 1:])]), [3], [4])


def test_empty_parts_from_each_back_end(run):
    q, k, v = run.dense(3, 9)
    full, empty = run(q, k, v), run(q, k, v, kv_lens=run.ints([0]))
    for parts in ([empty, full], [full, empty], [empty, empty, full]):
        assert all(map(torch.equal, attnkit.merge(parts), full))
    assert_rows(attnkit.merge([empty, empty]), [0] * 3, [0] * 3)


@pytest.mark.parametrize("cuts", [(0, 4), (0, 2, 4), (0, 1, 2, 3, 4), (0, 0, 4), (0,) * 12 + (4,)], ids=str)
def test_a_sink_goes_to_one_part(run, cuts):
    q, k, v = run.ramp(1, 4)
    sinks = torch.zeros(1, device=run.device)
    parts = [
        run(q, k[:, start:stop], v[:, start:stop], sinks=None if i else sinks)
        for i, (start, stop) in enumerate(itertools.pairwise(cuts))
    ]
    assert_rows(attnkit.merge(parts), [2], [5])


def test_causal_parts_at_their_true_positions(run):
    q, k, v = run.dense(4, 4, batch=2, heads=4, dtype=torch.float32 if run.backend != "hopper" else torch.float16)
    parts = [run(q, k[:, at : at + 2], v[:, at : at + 2], causal=True, q_offset=-at) for at in (0, 2)]
    assert_right(*attnkit.merge(iter(parts)), q, k, v, causal=True)


def test_no_rows():
    out, lse = attnkit.merge([(torch.empty(0, 3, 8), torch.empty(3, 0))] * 2)
    assert (out.shape, lse.shape) == ((0, 3, 8), (3, 0))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([part(0, 0)[0]], TypeError, r"parts\[0\] must be an \(out, lse\) pair"),
        ([part(0, 0), (torch.zeros(1, 2, 3, 4), part(0, 0)[1])], ValueError, r"\[1, 2, 3, 4\] in parts\[1\]"),
        ([(part(0, 0)[0], torch.zeros(1, 2, 3))], ValueError, r"must have shape \[1, 3, 2\]; got \[1, 2, 3\]"),
        ([(part(0, 0)[0], part(0, 0)[1].half())], TypeError, "float32 lse; got"),
        ([part(0, 0), [x.to("meta") for x in part(0, 0)]], ValueError, "must be on cpu"),
    ],
)
def test_bad_parts(parts, error, message):
    with pytest.raises(error, match=message):
        attnkit.merge(parts)
