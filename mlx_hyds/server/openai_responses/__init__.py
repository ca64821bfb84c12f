"""OpenAI's Responses API, which Codex speaks: POST /v1/responses.

Each request brings its whole conversation, though it may refer to recent output items by id.
"""

from mlx_hyds.server.openai_responses.body import ResponsesBody
from mlx_hyds.server.openai_responses.writer import ResponsesWriter

__all__ = ["ResponsesBody", "ResponsesWriter"]
