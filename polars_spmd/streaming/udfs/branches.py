"""Control dependence in Python bytecode: which branches decide whether an instruction runs."""

import dis
import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

RETURNS = ("RETURN_VALUE", "RETURN_CONST")
RAISES = ("RAISE_VARARGS", "RERAISE")
JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")

# As a bit mask, every instruction. From where it stands, all paths raise.
_ALL = -1


def deciding_branches(instructions: Sequence[dis.Instruction]) -> dict[int, list[int]]:
    """The positions of the nearest such branches, by the instruction's position.

    Paths that raise are ignored, since an error is not a wrong result.
    """
    successors = _successors(instructions)
    # The post-dominators, as bit masks: what is sure to run from each instruction on.
    sure, before = [_ALL] * len(instructions), None
    while sure != before:
        before = sure.copy()
        for at, each in reversed(list(enumerate(instructions))):
            may_end = each.opname in (*RETURNS, "YIELD_VALUE")
            later = functools.reduce(operator.and_, (sure[e] for e in successors[at]), _ALL)
            sure[at] = 1 << at | (0 if may_end else later)
    found = defaultdict(list)
    for branch, ways in enumerate(successors):
        for way in ways:
            if len(ways) > 1 and sure[way] != _ALL:
                bits = reversed(f"{sure[way] & ~sure[branch]:b}")
                for at in (at for at, bit in enumerate(bits) if bit == "1"):
                    found[at].append(branch)
    return found


def _successors(instructions: Sequence[dis.Instruction]) -> list[list[int]]:
    positions = {each.offset: at for at, each in enumerate(instructions)}
    same, successors = _equal_returns(instructions), []
    for at, each in enumerate(instructions):
        ways = [] if each.opname.startswith((*RETURNS, *RAISES, *JUMPS)) else [at + 1]
        ways += [positions[each.argval]] if each.opcode in dis.hasjrel else []
        successors.append([same.get(way, way) for way in ways if way < len(instructions)])
    return successors


def _equal_returns(instructions: Sequence[dis.Instruction]) -> dict[int, int]:
    """For the start of each `return` statement, that of the first with the same code.

    A choice between those changes nothing, and the compiler copies a short one into each branch.
    """
    first: dict[object, int] = {}
    same = {}
    for end in (at for at, each in enumerate(instructions) if each.opname in RETURNS):
        start, missing = end, int(instructions[end].opname == "RETURN_VALUE")
        while missing and start and not instructions[start].is_jump_target:
            start -= 1
            missing -= dis.stack_effect(instructions[start].opcode, instructions[start].arg)
        statement = instructions[start : end + 1]
        if not missing and not any(each.opcode in dis.hasjrel for each in statement):
            same[start] = first.setdefault(tuple((e.opname, e.arg) for e in statement), start)
    return same
