import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm._util.partial_json import NOTHING, PartialJson

scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text()
values = st.recursive(
    scalars,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(max_size=3), v, max_size=3),
    max_leaves=8,
)


def snapshots(text, size=1):
    parser = PartialJson()
    for start in range(0, len(text), size):
        parser.feed(text[start : start + size])
        if (value := parser.snapshot()) is not NOTHING:
            yield value


def begins(part, whole):
    if isinstance(part, dict):
        return all(begins(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) <= len(whole) and all(map(begins, part, whole))
    return whole.startswith(part) if isinstance(part, str) else repr(part) == repr(whole)


@given(values, st.integers(1, 9), st.booleans(), st.sampled_from([None, 1]))
def test_every_snapshot_begins_the_value_and_the_last_equals_it(value, size, escaped, indent):
    seen = list(snapshots(json.dumps([value], ensure_ascii=escaped, indent=indent), size))
    assert seen[-1] == [value]
    assert all(begins(part, [value]) for part in seen)


def test_numbers_keys_and_escapes_wait_until_they_are_whole():
    assert list(snapshots('{"a": 12'))[-1] == {}
    assert list(snapshots('{"a": 12, "b'))[-1] == {"a": 12}
    assert list(snapshots(r'["x\ud83d\ude0'))[-1] == ["x"]
    assert list(snapshots(r'["x\ud83d\ude00'))[-1] == ["x😀"]


@pytest.mark.parametrize(
    "text",
    ["[1 2]", "[1,]", '{"a":}', "{a: 1}", "[}", "[NaN]", r'["\uZZZZ and more"]', "[" * 201],
    ids=lambda text: text[:12],
)
def test_what_cant_be_json_is_refused(text):
    with pytest.raises(ValueError, match=r"."):
        list(snapshots(text))
