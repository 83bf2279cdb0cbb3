import pytest

from stackllm import InvalidRequestError, Reasoning, RuntimeConfig


def test_other_keywords_are_extras_and_extras_may_reuse_a_declared_name():
    config = RuntimeConfig(temperature=0, top_k=5, extras={"temperature": 1, "reasoning": {}})
    assert config.declared() == {"temperature": 0}
    assert config.extras == {"temperature": 1, "reasoning": {}, "top_k": 5}
    assert config.replace(top_k=6).extras["top_k"] == 6


def test_merging_goes_by_key_and_the_later_wins():
    first = RuntimeConfig(max_tokens=10, temperature=1, a=1, b=1)
    merged = first.merge(RuntimeConfig(temperature=0, max_tokens=None, b=2))
    assert merged == RuntimeConfig(max_tokens=10, temperature=0, a=1, b=2)


def test_reasoning_has_a_shorthand():
    assert RuntimeConfig(reasoning="high").reasoning == Reasoning(effort="high")
    assert RuntimeConfig(reasoning=2048).reasoning == Reasoning(budget_tokens=2048)


@pytest.mark.parametrize(
    "field",
    [
        {"max_tokens": 0},
        {"max_tokens": True},
        {"max_tokens": "10"},
        {"temperature": float("nan")},
        {"stop_sequences": "END"},
        {"reasoning": "extreme"},
        {"reasoning": True},
        {"reasoning": {"effort": "low", "budget_tokens": 5}},
        {"prompt_cache": "2h"},
        {"extras": 5},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(field):
    with pytest.raises(InvalidRequestError, match=f"RuntimeConfig.{next(iter(field))}"):
        RuntimeConfig(**field)
