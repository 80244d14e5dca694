from hypothesis import given
from hypothesis import strategies as st

from offsets.model import Plan, Range, size_of
from offsets.planning import capped, rejoined, split_expired

OFFSETS = st.one_of(st.integers(1, 20), st.integers(1, 2**62))
RANGES = st.lists(st.tuples(OFFSETS, OFFSETS), min_size=1, max_size=8).map(
    lambda spans: tuple(Range("t", number, start, start + size) for number, (start, size) in enumerate(spans))
)


@given(RANGES, OFFSETS)
def test_a_cap_is_used_exactly_and_shared_in_proportion(ranges, cap):
    chosen = {each.partition: each for each in capped(ranges, cap)}
    assert size_of(chosen.values()) == min(cap, size_of(ranges))
    assert cap < len(ranges) or len(chosen) == len(ranges)
    for number, each in chosen.items():
        whole = ranges[number]
        assert whole.start == each.start < each.end <= whole.end
        assert abs(each.size - whole.size * min(cap, size_of(ranges)) // size_of(ranges)) <= len(ranges) + 1


@given(RANGES, st.data())
def test_expired_and_readable_parts_make_up_the_ranges(ranges, data):
    starts = {each.source: data.draw(st.integers(0, each.end + 2)) for each in ranges}
    readable, expired = split_expired(ranges, starts)
    assert size_of(readable) + size_of(expired) == size_of(ranges)
    assert all(each.start >= starts[each.source] for each in readable)
    assert all(each.end <= starts[each.source] for each in expired)
    assert rejoined(expired, readable) == ranges


def test_an_id_depends_on_job_generation_number_and_ranges():
    ranges, other = (Range("t", 0, 0, 1),), (Range("t", 0, 0, 2),)
    plans = [
        ("a", "g", 1, ranges),
        ("b", "g", 1, ranges),
        ("a", "h", 1, ranges),
        ("a", "g", 2, ranges),
        ("a", "g", 1, other),
    ]
    assert len({Plan(*each).id for each in plans}) == len(plans)
