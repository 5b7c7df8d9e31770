"""Plans, shared prefixes and balance."""

import pytest
from harness import Runner
from paging import FP8, LONG, step

import attnkit


@pytest.fixture
def triton():
    pytest.importorskip("triton")
    return Runner("triton", str(attnkit.hardware.default_device()), "triton")


def planned(s, **options):
    """Each request's record, and the two lines."""
    from attnkit.kernels.paged.jobs import Request

    count, tables = len(s.lens), s.plan(**options).tables.cpu()
    narrow, wide, records = tables[: 12 * count + 4].split([count + 2, count + 2, 10 * count])
    return Request(*records.view(count, 10).T.tolist()), narrow.tolist(), wide.tolist()


def two_groups(run, q_lens=None, **shape):
    s = step(run, [700, 1100, 512, 90, 1050, 600, 1300], q_lens, **shape)
    return s.share([0, 2, 5], 512).share([1, 4], 1030)


@pytest.mark.usefixtures("eager_to_share")
class TestSharedPrefixes:
    def test_groups_are_found_from_the_table(self, triton):
        requests, _, _ = planned(two_groups(triton))
        assert requests.shared == [512, 1024, 512, 0, 1024, 512, 0]
        assert requests.size == [3, 2, 0, 0, 0, 0, 0]

    @pytest.mark.parametrize(("requests", "keys"), [([0, 1], 512), (range(7), 80)])
    def test_what_would_not_pay_is_not_shared(self, triton, requests, keys):
        assert not any(planned(step(triton, [600] * 7).share(requests, keys))[0].shared)

    def test_a_short_common_start_does_not_hide_longer_prefixes(self, triton):
        s = step(triton, [1400] * 6).share(range(6), 256).share([0, 2, 4], 1280).share([1, 3], 1120)
        assert planned(s)[0].shared == [1280, 1120, 1280, 1120, 1280, 0]

    def test_a_pair_that_shares_a_little_more_stays_with_the_crowd(self, triton):
        s = step(triton, [700] * 6).share(range(6), 512).share([1, 4], 560)
        assert planned(s)[0].shared == [512] * 6

    def test_rows_that_agree_only_here_and_there(self, run):
        s = step(run, [900] * 4).share(range(4), 800)
        s.table[2, 3], s.table[3, 20] = s.table[2, 53], s.table[3, 54]
        s.check()

    @pytest.mark.parametrize(
        "shape",
        [{}, {"page_size": 1}, {"page_size": 256}, {"heads": 28, "kv_heads": 4, "dim": 128}, {"cache_dtype": FP8[0]}],
        ids=str,
    )
    def test_decoding(self, run, shape):
        two_groups(run, **shape).check(sinks=run.randn(shape.get("heads", 4)))

    def test_mla(self, run):
        s = step(run, [530, 600, 512], heads=16, dim=576, v_dim=512, layout="latent")
        s.share(range(3), 512).check()

    def test_drafts_and_prefill_in_a_group(self, run):
        s = two_groups(run, [3, 8, 1, 0, 2, LONG, 1], tail=1)
        s.check(causal=True, draft_mask=run.randn(len(s.q), 8) > 0)

    @pytest.mark.parametrize("options", [{"window": (650, 0)}, {"q_offset": 400, "causal": True}], ids=str)
    def test_a_prefix_that_not_all_see(self, run, options):
        step(run, [700, 600, 512, 640, 651, 652]).share(range(6), 512).check(**options)

    def test_bias_and_mask(self, run):
        two_groups(run).check(bias=run.randn(7, 4, 1300), mask=run.randn(7, 1, 1300) > 0)

    def test_a_group_taller_than_a_tile(self, run):
        step(run, [300] * 11, heads=16).share(range(11), 288).check()

    @pytest.mark.parametrize("q_len", [1, 4])
    def test_hundreds_of_requests(self, gpu, q_len):
        s = step(gpu, [600] * 700, [q_len] * 700)
        s.share(range(0, 700, 2), 512).share(range(1, 700, 6), 300).check(causal=True)


def test_shares_are_equal_however_skewed_the_batch(triton):
    requests, narrow, _ = planned(step(triton, [9000] + [100] * 20))
    *starts, total, share = narrow
    assert starts[1] > total / 2 > 3 * share and set(requests.kind) == {1}


def test_one_plan_serves_all_layers_and_is_refreshed_in_place(run):
    s = step(run, [300, 200, 100], [1, LONG, 2])
    plan = s.plan(causal=True)
    address = plan.tables.data_ptr()
    s.check(causal=True, plan=plan)
    s.cache = attnkit.PagedKVCache(s.cache.value, s.cache.key)
    s.lens.copy_(run.ints([290, 17, 0]))
    s.ragged["cu_seqlens_q"].copy_(run.offsets([LONG, 1, 1]))
    plan.refresh()
    s.check(causal=True, plan=plan, softcap=3.0, scale=0.2)
    assert plan.tables.data_ptr() == address


@pytest.mark.parametrize(
    ("change", "message"),
    [({"window": (9, 0)}, "causal and window was"), ({"q_offset": 0}, "q_offset was None and is now 0")],
)
def test_a_plan_for_another_call_is_refused(run, change, message):
    s = step(run, [30, 20])
    with pytest.raises(ValueError, match=f"plan was made for another call: {message}"):
        s(plan=s.plan(), **change)
    with pytest.raises(ValueError, match="plan was made for another call: q was"):
        step(run, [30, 20, 10])(plan=s.plan())
