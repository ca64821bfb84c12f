"""Hides torch from the Pythons that tests start.

Users have none, and transformers would spend half of a command's start on importing it.
"""

from importlib.machinery import PathFinder

_find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else _find(name, *rest)
