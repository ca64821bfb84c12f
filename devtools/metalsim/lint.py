"""Metal's rules that the OpenCL compiler does not share."""

import re

from .errors import CompileError

_FORBIDDEN = {
    r"\blong\s+long\b|\b\d+u?ll\b|\b0x[\da-f]+u?ll\b": "Metal has no long long",
    r"[=(,]\s*\[[&=\w, ]*\]\s*[({]": "not every Metal compiler accepts lambdas",
    r"\bgoto\b": "Metal has no goto",
}
_BUILT_IN_TYPES = (
    r"auto|void|(?:packed_)?(?:bool|u?char|u?short|u?int|u?long|half|b?float)[234]?|size_t"
    r"|u?int\d+_t|b?float16_t|atomic_\w+|simdgroup_\w+8x8"
    r"|(?:vec|packed_vec|atomic|array|simdgroup_matrix)<[^<>;]*>"
)
_DECLARED_TYPE = re.compile(r"\b(?:typename|class|struct|using)\s+(?!namespace)(\w+)(?!\w|::)")
_QUALIFIER = r"(?:const|volatile|constexpr|unsigned|device|constant|threadgroup|thread)\b"
_ADDRESS_SPACE = re.compile(r"\b(?:device|constant|threadgroup|thread)\b")


def lint(code: str) -> None:
    """Raise for the first broken rule in `code`, which has no comments."""
    for pattern, rule in _FORBIDDEN.items():
        if found := re.search(pattern, code, re.I):
            raise _error(rule, found)

    declared = "".join(rf"|{name}(?:<[^<>;]*>)?" for name in set(_DECLARED_TYPE.findall(code)))
    pointer = (
        rf"(?<![\w:.])(?:{_QUALIFIER}\s+)*(?:metal::)?(?:{_BUILT_IN_TYPES}{declared})"
        rf"(?:\s+{_QUALIFIER})*\s*(?:\*|&(?!&)|\(&\w+\)\[)"
    )
    for found in re.finditer(pointer, code):
        if not _ADDRESS_SPACE.search(found[0]):
            raise _error("a pointer or reference must name its address space", found)


def _error(rule: str, found: re.Match) -> CompileError:
    line = found.string.splitlines()[found.string.count("\n", 0, found.end())]
    return CompileError(f"{rule}: {line.strip()}")
