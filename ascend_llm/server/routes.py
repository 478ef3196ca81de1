"""The routes that take a body."""

from typing import Any

from ascend_llm.server.chat import Chat
from ascend_llm.server.completions import Completions
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.responses.request import Responses
from ascend_llm.server.tokens import Detokenize, Tokenize

ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
