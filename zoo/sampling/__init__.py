"""Choosing the next token: the options, penalties, bans and grammars."""
