import json
import pickle
from decimal import Decimal

from stackllm import AssistantMessage, Response, Tokens

RELEASED_PICKLE = b"cstackllm._tokens\nTokens\n)\x81](K\nK\x05K\x02K\x01K\x03eb."


def test_a_pickle_with_the_first_five_fields_takes_defaults_for_the_rest():
    tokens = pickle.loads(RELEASED_PICKLE)
    assert tokens == Tokens(10, 5, 2, 1, 3)
    assert (tokens.parts, tokens.cost) == ((), None)


def test_a_sum_keeps_every_count_and_each_separately_priced_part():
    advice = Tokens(100, 10, cache_write=7, cache_write_1h=7)
    total = Tokens(1, 2, image_output=2, web_searches=1) + advice.as_part("big")
    assert total == Tokens(101, 12, 0, 7)
    assert (total.cache_write_1h, total.image_output, total.web_searches) == (7, 2, 1)
    assert total.parts == (("big", advice),)


def test_a_sum_has_a_cost_only_if_all_its_tokens_have_one():
    priced = Tokens(1, 1, cost=Decimal("0.25"))
    assert (Tokens() + priced + priced + Tokens(0, 0)).cost == Decimal("0.5")
    assert (priced + Tokens(1, 1)).cost is None
    assert (Tokens(1, 1) + priced + priced).cost is None


def test_parts_and_cost_survive_pickle_and_json():
    tokens = Tokens(1, 2, cost=Decimal("1E-9")) + Tokens(3, 4, cost=Decimal(1)).as_part("big")
    message = AssistantMessage(content="Hi")
    stored = json.loads(json.dumps(tokens.to_dict()))
    for copy in pickle.loads(pickle.dumps(tokens)), Response(message=message, tokens=stored).tokens:
        assert (copy, copy.parts, copy.cost) == (tokens, tokens.parts, Decimal("1.000000001"))


def test_the_rarer_counts_are_shown_only_when_there_are_some():
    assert repr(Tokens(1, 2)) == (
        "Tokens(input=1, output=2, cache_read=0, cache_write=0, reasoning=0)"
    )
    assert Tokens(1, 2, image_output=2).to_dict() == Tokens(1, 2).to_dict() | {"image_output": 2}
