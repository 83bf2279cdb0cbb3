import pickle
import pickletools

import pytest

import stackllm
from stackllm import AssistantMessage, ImageBlock, RateLimitError, Response, ToolCall, UserMessage


def test_a_pickle_names_no_private_module():
    turn = AssistantMessage(content="Hi", tool_calls=[ToolCall(id="a", name="f", arguments={})])
    stored = [
        UserMessage(content=[ImageBlock.from_bytes(b"\x89PNG\r\n\x1a\n", "image/png"), "What?"]),
        Response(message=turn, finish_reason="tool_calls", tokens=stackllm.Tokens(input=1)),
        RateLimitError("Slow down."),
    ]
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(stored)) if type(text) is str}
    assert {text for text in texts if text.startswith("stackllm")} == {"stackllm"}


@pytest.mark.parametrize("module", ["stackllm._messages", "stackllm._records.messages"])
def test_the_module_names_in_earlier_releases_pickles_still_resolve(module):
    assert pickle.loads(f"c{module}\nUserMessage\n.".encode()) is UserMessage


def test_capabilities_pickled_by_an_earlier_release_still_resolve():
    pickled = b"cstackllm.providers._capabilities\nCapabilities\n."
    assert pickle.loads(pickled) is stackllm.Capabilities
