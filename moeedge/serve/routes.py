"""The POST routes, each with the class of its reply."""

from __future__ import annotations

from moeedge.serve.anthropic import AnthropicReply, TokenCountReply
from moeedge.serve.chat import ChatReply
from moeedge.serve.completion import CompletionReply
from moeedge.serve.reply import Reply
from moeedge.serve.responses import ResponsesReply
from moeedge.serve.tokens import DetokenizeReply, TokenizeReply

POST_ROUTES: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponsesReply,
    "/v1/messages": AnthropicReply,
    "/v1/messages/count_tokens": TokenCountReply,
    "/tokenize": TokenizeReply,
    "/detokenize": DetokenizeReply,
}


def reply_class(path: str) -> type[Reply]:
    """Returns the class that shapes this path's errors. Any other path has OpenAI's form."""
    return POST_ROUTES.get(path, Reply)
