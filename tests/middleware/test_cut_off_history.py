from stackllm import AssistantMessage, ToolCall, UserMessage
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator
from tests.calls import client_for


async def test_a_tool_loop_goes_on_from_a_cut_off_call_that_the_user_has_replied_to():
    def ls() -> str:
        return "a.py"

    turn = AssistantMessage(tool_calls=[ToolCall(id="1", name="ls", arguments=None)])
    history = [UserMessage(content="List them."), turn, UserMessage(content="Never mind.")]
    response = await client_for(Simulator("Fine."), ToolLoop([ls])).complete(history)
    assert [message.text for message in response.new_messages] == ["Fine."]
