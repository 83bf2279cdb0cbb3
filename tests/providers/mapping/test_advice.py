import pytest

from stackllm import (
    Anthropic,
    AudioBlock,
    OpenAIResponses,
    Request,
    UnsupportedContentBlockError,
    UserMessage,
)


@pytest.mark.parametrize("vendor", [Anthropic, OpenAIResponses])
def test_capabilities_are_not_advised_for_a_block_that_the_format_lacks(vendor):
    provider = vendor("m", api_key="k", config={"max_tokens": 16})
    message = UserMessage(content=[AudioBlock.from_url("https://example.com/a.mp3")])
    with pytest.raises(UnsupportedContentBlockError, match=r"use a model that takes it$"):
        provider.encode(Request(provider, [message]))
