import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm.providers._http.sse import EventSplitter

NEWLINES = st.sampled_from([b"\n", b"\r\n", b"\r"])
# With the characters at which str.splitlines() would also split.
LINES = st.text(st.sampled_from("ad:{ é🙂\u2028\u2029\x85\x0b\x0c\x1c\0"), max_size=9).map(
    str.encode
)
IGNORED = st.lists(
    st.sampled_from([b"event: x", b": data: ping", b"id: 1", b"retry: 5"]), max_size=2
)
EVENTS = st.lists(st.tuples(IGNORED, st.lists(LINES, max_size=3), IGNORED), max_size=6)
NOISE = st.lists(
    st.sampled_from([b"data:", b"event:", b":", b"\n", b"\n\n", b"\r", b"\xef\xbb\xbf", b"x"])
    | st.binary(max_size=3),
    max_size=30,
).map(b"".join)
CUTS = st.lists(st.integers(0, 200), max_size=20).map(sorted)


def split(stream, cuts=(), limit=10_000):
    """The events, the unfinished last one, and the stray lines."""
    splitter = EventSplitter(limit)
    chunks = (stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)]))
    events = [data for chunk in chunks for _, data in splitter.feed(chunk)]
    last, stray = splitter.finish()
    return events, last[1] if last else b"", stray


@given(EVENTS, NEWLINES, CUTS, st.sampled_from([b"", b"\xef\xbb\xbf"]))
def test_events_come_back_as_they_were_written(events, newline, cuts, bom):
    lines = [
        line
        for before, data, after in events
        for line in (*before, *(b"data:" + piece for piece in data), *after, b"")
    ]
    stream = bom + b"".join(line + newline for line in lines)
    assert split(stream, cuts) == ([b"\n".join(data) for _, data, _ in events if data], b"", b"")


@given(NOISE, CUTS)
def test_where_the_reads_end_makes_no_difference(stream, cuts):
    assert split(stream, cuts) == split(stream) == split(stream, range(len(stream)))


@given(st.lists(st.integers(6, 40), min_size=1, max_size=8), CUTS)
def test_the_limit_is_on_each_event_however_it_is_read(sizes, cuts):
    stream = b"".join(b"data:".ljust(size - 1, b"x") + b"\n\n" for size in sizes)
    assert len(split(stream, cuts, max(sizes))[0]) == len(sizes)
    with pytest.raises(ValueError, match=r"Limits\.max_event_bytes"):
        split(stream, cuts, max(sizes) - 1)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_given_as_soon_as_its_blank_line_starts(newline):
    assert EventSplitter(99).feed(b"data:1" + newline + newline[:1]) == [(None, b"1")]


def test_an_unfinished_event_and_stray_lines_are_kept_for_the_end():
    assert split(b'data:1\n\n{"error":\n 1}\ndata:2') == ([b"1"], b"2", b'{"error":\n 1}')


def test_stray_lines_cannot_pile_up():
    with pytest.raises(ValueError, match=r"Limits\.max_event_bytes"):
        split(b"<p>\n\n" * 99, range(0, 495, 5), limit=99)
