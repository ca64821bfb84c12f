"""The grammar of the numbers within bounds.

llguidance's own ranges let some excluded bounds pass and allow no exponent, which would cut `1e-05`
short at `1`. So it writes only the multiples, which no short pattern can.
"""

import math
from decimal import Decimal
from fractions import Fraction

from mlx_hyds.chat.grammar.keywords import Unenforceable
from mlx_hyds.chat.grammar.lark import Lark, either
from mlx_hyds.chat.grammar.shapes import Shape
from mlx_hyds.chat.schemas import Schema

LARGEST = Decimal("1e40")  # a wider bound, such as a float64's, counts as this
LARGEST_MULTIPLE = Fraction(2**53)  # llguidance's bounds are floats
LARGEST_STEP = 10_000  # without its decimal point; the lexer has a state for each remainder
EXPONENTS = range(-45, 39)  # those of a float32
_DIGITS, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"


def numbers(lark: Lark, shape: Shape) -> str | None:
    if not shape.keywords:
        tail = "" if shape.integer else f"{_FRACTION}([eE][+-]?[0-9]+)?"
        return lark.terminal(f"/-?{_DIGITS}{tail}/")
    least = _bound(shape.all("minimum"), shape.all("exclusiveMinimum"), shape.integer, -1)
    most = _bound(shape.all("maximum"), shape.all("exclusiveMaximum"), shape.integer, 1)
    if least > most:
        return None
    if shape.all("multipleOf"):
        return _multiples(lark, shape, least, most)
    negative = _unsigned(shape, "-", most.copy_negate(), least.copy_negate())
    body = either(_unsigned(shape, "", least, most) + negative)
    return body and lark.unless_empty(lark.terminal(body))


def _bound(inclusive: list[float], exclusive: list[float], integer: bool, sign: int) -> Decimal:
    """The largest number allowed, or with a `sign` of -1 the smallest."""
    upper = [sign * each for each in inclusive]
    for each in (sign * each for each in exclusive):
        if integer or abs(each) > 2**53:
            upper.append(math.ceil(each) - 1)
        else:  # a number that is only just inside would be read as the bound itself
            upper.append(math.nextafter(each, -math.inf) if each else -float(1 / LARGEST))
    bound = min([LARGEST, *(Decimal(repr(each)) for each in upper)])
    return bound if sign > 0 else bound.copy_negate()


def _unsigned(shape: Shape, sign: str, least: Decimal, most: Decimal) -> list[str]:
    """The numbers that are written with this sign, and are within these bounds without it."""
    if most < 0 or (sign and most == 0):
        return []
    sets = [f"/{_DIGITS}{'' if shape.integer else _FRACTION}/", f"~/{_above(most)}/"]
    sets += [f"/{_above(least)}|{_equal(least)}/"] if least > 0 else []
    options = [f'"{sign}" ({" & ".join(sets)})']
    exponents = [
        ("-" if power < 0 else r"\+?") + f"0?{abs(power)}"
        for power in EXPONENTS
        if least <= Decimal(10) ** power <= most / 10 and not shape.integer
    ]
    if exponents:  # of the decades that are wholly within
        options.append(f"/{sign}[1-9]{_FRACTION}[eE]({'|'.join(exponents)})/")
    return options


def _split(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(number: Decimal) -> str:
    whole, fraction = _split(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _above(number: Decimal) -> str:
    """A larger number is longer, or has a larger digit where it first differs."""
    whole, fraction = _split(number)
    forms = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for i, digit in enumerate(map(int, whole)):
        rest = f"[0-9]{{{len(whole) - i - 1}}}{_FRACTION}"
        forms += [f"{whole[:i]}[{digit + 1}-9]{rest}"] if digit < 9 else []
    for i, digit in enumerate(map(int, fraction)):
        forms += [rf"{whole}\.{fraction[:i]}[{digit + 1}-9][0-9]*"] if digit < 9 else []
    return "|".join(forms)


def _multiples(lark: Lark, shape: Shape, least: Decimal, most: Decimal) -> str | None:
    steps = [Fraction(repr(step)) for step in (*shape.all("multipleOf"), *[1] * shape.integer)]
    step = Fraction(
        math.lcm(*(each.numerator for each in steps)),
        math.gcd(*(each.denominator for each in steps)),
    )
    coefficient = int(f"{Decimal(step.numerator) / step.denominator:f}".replace(".", ""))
    if coefficient > LARGEST_STEP or Fraction(max(least, -most)) > LARGEST_MULTIPLE:
        raise Unenforceable(f"`multipleOf` {float(step):g} has too many digits, or its bounds have")
    schema: Schema = {"type": "integer" if step.denominator == 1 else "number"}
    if least > -LARGEST:
        schema["minimum"] = float(math.ceil(max(Fraction(least), -LARGEST_MULTIPLE) / step) * step)
    if most < LARGEST:
        schema["maximum"] = float(math.floor(min(Fraction(most), LARGEST_MULTIPLE) / step) * step)
    return lark.unless_empty(lark.json(schema | {"multipleOf": float(step)}))
