"""Turns the Metal source that MLX generates for a call into C++ for OpenCL, line for line."""

import re
from dataclasses import dataclass, replace

import mlx.core as mx

from .errors import CompileError
from .intercept import Call, Kernel
from .lint import lint

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{\n", re.S)
_PARAMETER = re.compile(r"\s*(.*?) (\w+) \[\[(\w+)(?:\((\d+)\))?\]\]")
_INSTANTIATION = re.compile(r"template \[\[host_name.*decltype\(.*\) (\w+<.*>);")
_ALIGNMENT = re.compile(r"alignas\(\w+\)|__attribute__\(\(aligned\(\w+\)\)\)")
_DECLARATOR = r"\w+(?:\s*\[[^\]]*\])*"
_THREADGROUP_VARIABLES = re.compile(
    rf"\bthreadgroup\s+((?:[\w:]+(?:<[^;=]*?>)?\s+)+?)({_DECLARATOR}(?:\s*,\s*{_DECLARATOR})*)\s*;"
)
_BFLOAT_LITERAL = re.compile(r"(?<![\w.])(\d+\.\d*(?:e[-+]?\d+)?|\.\d+)bf\b", re.I)
# Unrolling changes no result, and multiplies the time to compile.
_UNROLL = re.compile(
    r'#\s*pragma (?:clang loop )?unroll.*|_Pragma\("[^"]*unroll[^"]*"\)'
    r"|(?<!define )MLX_MTL_PRAGMA_UNROLL"
)


@dataclass(frozen=True)
class Program:
    """One template instance of a kernel."""

    metal: str
    cpp: str
    buffers: tuple[str, ...]
    threadgroup_variables: tuple[str, ...]


def generated_source(kernel: Kernel, call: Call) -> str:
    """What MLX would hand to Apple's compiler. Without Metal it builds that only for an export."""
    sources = []

    def collect(record: dict) -> None:
        if record.get("name") == "CustomKernel":
            sources.append(record["arguments"][1])

    def trace(*inputs: mx.array) -> list[mx.array]:
        return kernel.real(**vars(replace(call, inputs=inputs, stream=None)))

    mx.export_function(collect, trace, *[mx.zeros(x.shape, x.dtype) for x in call.inputs])
    return sources[0]


def translate(metal: str) -> Program:
    code = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), metal)
    lint(code)
    code = _BFLOAT_LITERAL.sub(r"bfloat(\1f)", _UNROLL.sub("", code))
    code = _copy_conditional_operands(code)

    signature = _SIGNATURE.search(code)
    assert signature, "MLX no longer writes kernels as this simulator expects"
    function, parameters = signature[1], _PARAMETER.findall(signature[2].replace(",\n", "\n"))
    instance = _INSTANTIATION.search(code)
    body, variables = _bind_threadgroup_variables(_INSTANTIATION.sub("", code[signature.end() :]))
    buffers = tuple(name for _, name, attribute, _ in parameters if attribute == "buffer")
    if len(buffers) > 31:
        raise CompileError(f"{len(buffers)} buffers are over Metal's limit of 31")

    plain_signature = re.sub(r"\[\[.*?\]\]", "", signature[0])
    arguments = ", ".join(_argument(kind, what, slot) for kind, _, what, slot in parameters)
    entry = (
        'extern "C" __attribute__((visibility("default"), no_sanitize("thread"), flatten))\n'
        "void sim_kernel(const ulong* buffers, const sim::Place& place) {\n"
        f"  {instance[1] if instance else function}({arguments});\n}}\n"
    )
    head = code[: signature.start()] + "__attribute__((noinline)) " + plain_signature
    return Program(metal, head + body + entry, buffers, variables)


def _argument(kind: str, attribute: str, slot: str) -> str:
    if attribute != "buffer":
        return f"sim::attributes::{attribute}(place)"
    return f"{'*' if kind.endswith('&') else ''}({kind[:-1]}*)buffers[{slot}]"


def _copy_conditional_operands(code: str) -> str:
    """In OpenCL's `c ? a : b`, objects of two address spaces have no common type. Copies do."""
    open_conditionals = 0

    def mark(token: re.Match) -> str:
        nonlocal open_conditionals
        if token[0] == "?" or (token[0] == ":" and open_conditionals):
            open_conditionals += 1 if token[0] == "?" else -1
            return f"{token[0]} sim::Copy()->*"
        return token[0]

    return re.sub(r'"[^"\n]*"|::|[?:]', mark, code)


def _bind_threadgroup_variables(body: str) -> tuple[str, tuple[str, ...]]:
    """Make each threadgroup variable a reference to storage that the runtime watches."""
    names: list[str] = []

    def bind(declaration: re.Match) -> str:
        code = ""
        for declarator in re.findall(_DECLARATOR, declaration[2]):
            name, bracket, extents = (part.strip() for part in declarator.partition("["))
            kind = f"sim_type_{len(names)}"
            storage = f"sim::sim_threadgroup_variable({len(names)}, sizeof({kind}))"
            code += f"typedef {declaration[1]} {kind}{bracket}{extents}; "
            code += f"threadgroup {kind}& {name} = *(threadgroup {kind}*){storage}; "
            names.append(name)
        return code.replace("\n", " ") + "\n" * declaration[0].count("\n")

    return _THREADGROUP_VARIABLES.sub(bind, _ALIGNMENT.sub("", body)), tuple(names)
