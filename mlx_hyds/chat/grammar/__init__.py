"""Replies that are valid by construction: llguidance grammars, and their token masks."""

from mlx_hyds.chat.grammar.matcher import Matcher
from mlx_hyds.chat.grammar.reply import reply_grammar

__all__ = ["Matcher", "reply_grammar"]
