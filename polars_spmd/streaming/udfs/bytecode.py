"""Follows values through Python bytecode without running it. Source text is not always there."""

import dis
import functools
from collections.abc import Hashable
from types import CodeType
from typing import TYPE_CHECKING, Any

from polars_spmd.streaming.udfs.branches import JUMPS, RAISES, RETURNS, deciding_branches

if TYPE_CHECKING:
    from polars_spmd.streaming.udfs.frames import Frame

# All that a value on the stack may be, or be computed from.
Origins = frozenset[Hashable]
NOTHING: Origins = frozenset()
# The names of a call's last arguments.
Keywords = tuple[str, ...]
# As such a name: what is unpacked with stars, and may go to any parameter that is left.
ANY_NAME = "**"

_ENDS = (*RETURNS, *RAISES, *JUMPS)
_ACTS_ON = ("POP_JUMP", "JUMP_IF", "RAISE_VARARGS")
_DISCARDS = ("POP_", "END_FOR", "END_ASYNC", "RERAISE", "STORE_NAME")
_FILLS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")
_MAKES = ("LOAD_", "PUSH_", "BUILD_", "RETURN_GENERATOR", "IMPORT_")
_LOCALS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST", "STORE_DEREF")


@functools.lru_cache(1024)
def _disassemble(code: CodeType) -> tuple[list[dis.Instruction], set[int], dict[int, list[int]]]:
    instructions = list(dis.get_instructions(code))
    return instructions, _searches(instructions), deciding_branches(instructions)


def _searches(instructions: list[dis.Instruction]) -> set[int]:
    """The loops with several `return`s, whose result depends on which item comes first."""
    returns = [each.offset for each in instructions if each.opname.startswith("RETURN_")]
    loops = (each for each in instructions if each.opname == "FOR_ITER")
    return {
        loop.offset for loop in loops if sum(loop.offset < at < loop.argval for at in returns) > 1
    }


def interpret(code: CodeType, frame: "Frame") -> None:
    """One pass. Call it again until `frame` learns nothing new from loops."""
    instructions, searches, branches = _disassemble(code)
    machine = _Machine(code, frame)
    at_jumps: dict[int, list[Origins]] = {}
    for position, instruction in enumerate(instructions):
        if machine.stack and (instruction.is_jump_target or instruction.opname in JUMPS):
            machine.stack[-1] |= frame.conditions  # As at the end of `a` or `b` in `a if c else b`.
        frame.enter(branches.get(position, ()))
        if arrived := at_jumps.pop(instruction.offset, None):
            machine.stack = _merged(machine.stack, arrived)
        before, has_filled = machine.stack.copy(), machine.previous.startswith(_FILLS)
        machine.step(instruction)
        if instruction.offset in searches:
            frame.give_back(frame.compute(machine.stack[-1]))
        if instruction.opcode in dis.hasjrel:
            if not instruction.opname.startswith(JUMPS):
                frame.branch(position, NOTHING.union(*before[-1:]))
            target = instruction.argval
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
            arriving = before[:effect] if effect < 0 else before + [NOTHING] * effect
            if target > instruction.offset:
                at_jumps[target] = _merged(at_jumps.get(target, []), arriving)
            elif has_filled:  # A comprehension's result lies under the loop's iterator.
                for stack in at_jumps.values():
                    stack[: len(arriving)] = map(frozenset.union, stack.copy(), arriving)
        if instruction.opname.startswith(_ENDS):
            machine.stack = []


def _merged(first: list[Origins], second: list[Origins]) -> list[Origins]:
    """From the top, since an exception handler's stack is not known to its bottom."""
    longer, shorter = sorted((first, second), key=len, reverse=True)
    padded = [NOTHING] * (len(longer) - len(shorter)) + shorter
    return [a | b for a, b in zip(longer, padded, strict=True)]


class _Machine:
    def __init__(self, code: CodeType, frame: "Frame") -> None:
        self._code, self._frame = code, frame
        # Those that the latest instructions have loaded.
        self._constants: list[Any] = []
        # What local variables were given since the last place that a jump can lead to.
        self._latest: dict[str, Origins] = {}
        self._last_callee = NOTHING
        self.stack: list[Origins] = []
        self.previous = ""

    def _reach(self, depth: int) -> None:
        self.stack[:0] = [NOTHING] * (depth - len(self.stack))

    def _pop(self, count: int) -> list[Origins]:
        self._reach(count)
        kept = len(self.stack) - count
        taken = self.stack[kept:]
        del self.stack[kept:]
        return taken

    def step(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        if instruction.is_jump_target or self.previous.startswith(_ENDS):
            self._constants, self._latest = [], {}
        if name in ("PRECALL", "EXTENDED_ARG"):  # Python 3.11 counts a call's arguments twice.
            return
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            self._call(instruction, effect)
        elif name.startswith(_LOCALS):
            self._access_locals(instruction)
        elif not self._access(instruction, effect):
            self._compute(instruction, effect)
        self.previous = name
        if name in ("LOAD_CONST", "KW_NAMES"):
            self._constants.append(self._code.co_consts[instruction.arg or 0])
        else:
            self._constants = [instruction.arg] if name == "LOAD_SMALL_INT" else []

    def _call(self, instruction: dis.Instruction, effect: int) -> None:
        name = instruction.opname
        count = 1 - effect if name == "CALL_FUNCTION_EX" else 2 + instruction.argval
        first, second, *arguments = self._pop(count + (name == "CALL_KW"))
        # One of the first two is empty, except that a comprehension has its iterator there.
        if first and second:
            arguments.insert(0, second)
        names: Keywords = ()
        if name == "CALL_FUNCTION_EX":
            known, others = self._frame.spread(arguments[0])
            arguments, names = [*known, others.union(*arguments[1:])], (ANY_NAME,)
        elif name == "CALL_KW" or self.previous == "KW_NAMES":
            names = self._constants[-1]
            arguments = arguments[:-1] if name == "CALL_KW" else arguments
        self._last_callee = first or second
        self.stack.append(self._frame.call(self._last_callee, arguments, names))

    def _access_locals(self, instruction: dis.Instruction) -> None:
        """From Python 3.13, one instruction may do two of these."""
        operand = instruction.argval
        names = operand if isinstance(operand, tuple) else [operand]
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=True):
            if verb == "LOAD":
                self.stack.append(self._frame.load(name, self._latest.get(name)))
            else:
                value = self._frame.conditions.union(*self._pop(1))
                self._frame.store(name, value)
                if "FAST" in instruction.opname:  # No other function can assign it.
                    self._latest[name] = value

    def _access(self, instruction: dis.Instruction, effect: int) -> bool:
        """False unless it reads or writes a global, an attribute or an item."""
        frame, name, operand = self._frame, instruction.opname, instruction.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            # On top, since an imported module's attribute is loaded after the call's empty slot.
            self.stack += [*[NOTHING] * (effect - 1), frame.load_global(operand)]
        elif name == "STORE_GLOBAL":
            frame.store_global(operand, *self._pop(1))
        elif name == "IMPORT_NAME":
            self._pop(2)
            level, members = self._constants[-2:]
            self.stack.append(frame.load_module("." * level + operand, members))
        elif name == "LOAD_SUPER_ATTR":
            found = frame.attribute(self._pop(3)[0], operand)
            self.stack += [found, *[NOTHING] * (effect + 2)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SPECIAL", "IMPORT_FROM"):
            (owner,) = self._pop(1)
            found = frame.attribute(owner, instruction.argrepr if "SPECIAL" in name else operand)
            self.stack += [owner, found] if name == "IMPORT_FROM" else [found, *[NOTHING] * effect]
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            *value, owner = self._pop(-effect)
            frame.store_attribute(owner, operand, NOTHING.union(*value))
        elif name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            operands = self._pop(-effect)
            owner = operands.pop(name != "DELETE_SUBSCR")
            frame.store_item(owner, NOTHING.union(*operands))
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            owner, key = self._pop(2)
            constant = self._constants[-1] if self._constants else None
            if self.previous == "BUILD_SLICE" or isinstance(constant, slice):  # A copy.
                self.stack.append(frame.compute(owner | key))
            else:
                self.stack.append(frame.item(owner, key, constant))
        else:
            return False
        return True

    def _compute(self, instruction: dis.Instruction, effect: int) -> None:
        frame, name, operand = self._frame, instruction.opname, instruction.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.stack.append(frame.load_constant(operand))
        elif name in ("COPY", "SWAP"):
            self._reach(operand)
            if name == "COPY":
                self.stack.append(self.stack[-operand])
            else:
                self.stack[-1], self.stack[-operand] = self.stack[-operand], self.stack[-1]
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            frame.give_back(*self._pop(1))
            self.stack.append(NOTHING)
        elif name == "RETURN_CONST":
            frame.give_back(NOTHING)
        elif name in ("GET_ITER", "GET_YIELD_FROM_ITER"):
            self.stack.append(frame.iterate(*self._pop(1)))
            if name != "GET_ITER":
                frame.give_back(self.stack[-1])
        elif name == "BINARY_OP":
            left, right = self._pop(2)
            self.stack.append(frame.operate(left, right, instruction.argrepr.endswith("=")))
        elif name == "BUILD_SET":
            self.stack.append(frame.make_set(NOTHING.union(*self._pop(operand))))
        elif name.startswith(_ACTS_ON):
            frame.act_on(NOTHING.union(*self._pop(-effect)))
        elif name.startswith(_DISCARDS):
            if self.previous in ("CALL", "CALL_KW"):
                frame.discard_result(self._last_callee)
            self._pop(-effect)
        elif name.startswith(_FILLS):
            added = frame.conditions.union(*self._pop(-effect))
            added = frame.iterate(added) if name == "LIST_EXTEND" else added
            self._reach(operand)
            self.stack[-operand] |= frame.compute(added)
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            self.stack.append(frame.make_function(NOTHING.union(*self._pop(1 - effect))))
        elif name == "BUILD_TUPLE":
            self.stack.append(frame.pack(instruction.offset, self._pop(operand)))
        elif name.startswith("UNPACK_"):
            self.stack += reversed(frame.unpack(self._pop(1)[0], effect + 1))
        elif name == "BEFORE_WITH":
            self.stack.append(frame.special(self.stack[-1], "__enter__"))
        elif name.startswith("FORMAT_"):
            self.stack.append(frame.in_order(NOTHING.union(*self._pop(1 - effect))))
        elif effect < 0 or name.startswith("BUILD_"):
            self.stack.append(frame.compute(NOTHING.union(*self._pop(1 - effect))))
        elif effect > 0:  # As the next item of a loop, a part of the value on top.
            self._reach(1)
            self.stack += [NOTHING if name.startswith(_MAKES) else self.stack[-1]] * effect
