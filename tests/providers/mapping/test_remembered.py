import copy
import datetime

import pytest

from stackllm import Anthropic, InvalidRequestError, Request, messages_from_anthropic

PROVIDER = Anthropic("claude-opus-4-6", api_key="test", config={"max_tokens": 9})


@pytest.fixture
def history(request):
    messages = [{"role": "user", "content": request.node.name}]
    for n in range(40):
        call = {"type": "tool_use", "id": f"c{n}", "name": "f", "input": {"a": 1, "b": [n]}}
        result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": "ok"}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    return messages


def body(messages):
    return PROVIDER.encode(Request(PROVIDER, messages)).body


def test_equal_dicts_give_the_same_records_again(history):
    first, second = (Request(PROVIDER, copy.deepcopy(history)).messages for _ in range(2))
    assert first == second
    assert first[1] is second[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda arguments: arguments["b"].append(7),
        lambda arguments: arguments.update(a=True),
        lambda arguments: arguments.update(a=1.0),
        lambda arguments: arguments.update(a=arguments.pop("a")),
        lambda arguments: arguments.update(a=datetime.date(2026, 1, 1)),
    ],
    ids=["nested", "equal bool", "equal float", "key order", "not built in"],
)
def test_a_dict_changed_between_calls_is_sent_as_it_is_then(history, change):
    before = [body(history) for _ in range(3)][-1]
    change(history[1]["content"][0]["input"])
    assert before != body(history) == body(messages_from_anthropic(history))


def test_a_change_to_one_callers_dict_does_not_reach_anothers_call(history):
    other = copy.deepcopy(history)
    before = body(history)
    history[1]["content"][0]["input"]["b"].append(7)
    assert body(other) == before


def test_a_record_changed_in_place_is_not_given_to_the_next_call(history):
    before = body(history)
    Request(PROVIDER, history).messages[1].tool_calls[0].arguments["b"].append(7)
    assert body(history) == before


def test_a_bad_message_in_a_long_history_is_named_by_its_position(history):
    history[13] = {"role": "narrator", "content": "Hi"}
    with pytest.raises(InvalidRequestError, match=r"messages\[13\]"):
        body(history)
