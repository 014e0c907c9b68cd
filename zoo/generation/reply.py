"""Replies that the first release pickled name this module."""

from zoo.replies.reply import Piece, Reply, ToolCall

__all__ = ["Piece", "Reply", "ToolCall"]
