"""The rule for an object's members, in JSON or as tags: each at most once, the required all."""

from typing import NamedTuple

from mlx_hyds.chat.grammar.keywords import Unenforceable
from mlx_hyds.chat.grammar.lark import EMPTY, ENDLESS, Lark, repeated

MAX_UNORDERED = 64  # the bits of a rule's parameter


class Member(NamedTuple):
    expression: str
    required: bool


def members_rule(
    lark: Lark,
    named: list[Member],
    other: str | None,
    *,
    separator: str,
    counts: tuple[int, int] = (0, ENDLESS),
    ordered: bool = False,
) -> str | None:
    """The `named` members and any number of `other` ones, within `counts` in all."""
    required = sum(member.required for member in named)
    least, most = max(counts[0], required), counts[1]
    available = ENDLESS if other else len(named)
    if least > min(most, available):
        return None
    if not named:
        return separated(other, separator, least, most) if other else EMPTY
    counted = least > required or most < available
    if counted and len(named) > MAX_UNORDERED:
        keywords = "`minProperties` and `maxProperties`"
        raise Unenforceable(f"{keywords} can count at most {MAX_UNORDERED} properties")
    if len(named) > MAX_UNORDERED or (ordered and not counted):
        last = [Member(separated(other, separator, 1, ENDLESS), required=False)] if other else []
        return repeated(_in_order(lark, named + last, separator), min(required, 1), 1)
    return _in_any_order(lark, named, other, separator, (least, most) if counted else None)


def separated(item: str, separator: str, least: int, most: int) -> str:
    if most == 0:
        return EMPTY
    some = f"{item} {repeated(f'{separator} {item}', max(least - 1, 0), _less(most, 1))}"
    return f"({some}){'' if least else '?'}"


def _less(most: int, taken: int) -> int:
    return most if most == ENDLESS else most - taken


def _in_order(lark: Lark, members: list[Member], separator: str) -> str:
    """At least one of the members. It goes by halves, since llguidance recurses into rules."""
    if len(members) == 1:
        return members[0].expression
    halves = members[: len(members) // 2], members[len(members) // 2 :]
    left, right = (_in_order(lark, half, separator) for half in halves)
    needs_left, needs_right = (any(member.required for member in half) for half in halves)
    both = f"{left} {repeated(f'{separator} {right}', int(needs_right), 1)}"
    return lark.rule(both if needs_left else f"{both} | {right}")


def _in_any_order(
    lark: Lark,
    named: list[Member],
    other: str | None,
    separator: str,
    counts: tuple[int, int] | None,
) -> str:
    """The rule's parameter has a bit for each member seen, with the required ones first."""
    required, (least, most) = sum(member.required for member in named), counts or (0, ENDLESS)
    complete = f"is_ones([0:{required}])" if required else "true"
    # Others repeat within a step, since llguidance's cost grows with the number of steps.
    others = lark.rule(f"({separator} {other})*") if other and not counts else ""
    first, rest = lark.declare(), lark.declare()
    for name, lead in ((first, ""), (rest, separator)):
        options = []
        for bit, member in enumerate(sorted(named, key=lambda member: not member.required)):
            new = f"bit_clear({bit})"
            if not member.required and most < len(named):  # room must stay for the required
                new = f"and({new}, bit_count_lt([{required}:{len(named)}], {most - required}))"
            options.append(f"{lead} {member.expression} {others} {rest}::set_bit({bit}) %if {new}")
        if not counts:
            options += [f"{EMPTY} %if {complete}"]
            options += [f"{other} {others} {rest}::_"] if other and name == first else []
        for seen in range(min(len(named), most) + 1) if counts else ():  # the others come last
            condition = f"%if and({complete}, bit_count_eq(_, {seen}))"
            options += [f"{EMPTY} {condition}"] if seen >= least else []
            if other and seen < most:
                last = separated(other, separator, max(least - seen, 1), _less(most, seen))
                options.append(f"{lead} {lark.rule(last)} {condition}")
        lark.define(name, " | ".join(options), parametric=True)
    return lark.rule(f"{first}::0x0")
