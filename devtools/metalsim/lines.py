"""Finds the source line of a faulty access. Only a fault pays for the debug build that it takes."""

import ctypes

from . import compiler


class _SymbolInfo(ctypes.Structure):
    _fields_ = [
        ("file", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    ]


def calling_line(cpp: str, offset: int) -> int:
    """The line of the call that returns `offset` bytes from the kernel's entry; 0 if unknown."""
    library = ctypes.CDLL(compiler.library_with_lines(cpp))
    entry = ctypes.cast(library.sim_kernel, ctypes.c_void_p).value
    symbol = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(entry + offset), ctypes.byref(symbol))
    name = symbol.name or b""
    return int(name.split(b"_")[1]) if name.startswith(b"line_") else 0
