"""A server that notes its requests, with the smallest reply of each wire format."""

import httpx

from stackllm import Client

CLAUDE = {"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn"}
CHAT = {"choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}]}
GEMINI = {"candidates": [{"finishReason": "STOP", "content": {"parts": [{"text": "ok"}]}}]}
RESPONSES = {"status": "completed", "output": []}
CONVERSE = {"output": {"message": {"content": [{"text": "ok"}]}}, "stopReason": "end_turn"}


class Server(httpx.MockTransport):
    """Gives its replies in order, and then repeats the last. A function gets the request."""

    def __init__(self, *replies):
        super().__init__(self.answer)
        self.replies, self.requests = list(replies), []

    def answer(self, request):
        self.requests.append(
            httpx.Request(
                request.method, request.url, headers=request.headers, content=request.content
            )
        )
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(request) if callable(reply) else reply
        return reply if isinstance(reply, httpx.Response) else httpx.Response(200, json=reply)

    @property
    def last(self):
        return self.requests[-1]

    def sent(self, header):
        return [request.headers.get(header) for request in self.requests]


async def ask(provider, messages="Hi", **options):
    return await Client(provider, layers=[]).complete(messages, max_tokens=50, **options)


async def ignore(event):
    pass
