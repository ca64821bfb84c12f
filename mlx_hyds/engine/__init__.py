"""Requests in, events out: the one place where our own commands generate tokens."""
