"""Anthropic's Messages API, which Claude Code speaks: POST /v1/messages."""

from mlx_hyds.server.anthropic.body import MessagesBody
from mlx_hyds.server.anthropic.writer import MessagesWriter

__all__ = ["MessagesBody", "MessagesWriter"]
