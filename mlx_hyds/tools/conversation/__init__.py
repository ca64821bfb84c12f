"""A chat with one model, which prefills only what is new."""

from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Statistics
from mlx_hyds.tools.conversation.conversation import Conversation, Piece, Reply

__all__ = ["Conversation", "Engine", "Piece", "Reply", "Statistics"]
