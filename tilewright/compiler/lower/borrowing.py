"""When a loaded tile can be read where it lies, because nothing overwrites that memory before its last use."""

from __future__ import annotations

from tilewright.compiler.ir import Block, Module, Operation, Value
from tilewright.compiler.lower.policy import is_lazy

# These are done with their operands when they end. A yield copies what it passes on.
_CONSUMERS = ("tt.store", "tt.reduce", "tt.assert", "scf.yield", "check.access", "check.overflow", "cpu.prefetch")
# The results of these may go on reading their operands.
_CARRIERS = ("tt.reshape", "tt.load")
_UNKNOWN_WRITES = ("tt.atomic_rmw", "tt.atomic_cas", "tt.call")
WRITES = ("tt.store", *_UNKNOWN_WRITES)
_KEEP_THEIR_TARGET = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.bitcast", "tt.trans", "tt.reshape")


def hazards(load: Operation, module: Module) -> set[Value] | None:
    """The arguments that must share memory with no other for the load to borrow, or None if it never may."""
    meanwhile = while_needed(load)
    return None if meanwhile is None else _stored_to(meanwhile, load, module)


def while_needed(load: Operation) -> list[Operation] | None:
    """The operations from the load to its last use, or None if those are not known."""
    assert load.block is not None
    users = _all_users(load.result)
    if not users or load.is_volatile:
        return None
    operations = load.block.operations
    enclosing = [_enclosing(user, load.block) for user in users]
    if None in enclosing:
        return None
    last = max(operations.index(op) for op in enclosing if op is not None)
    return [inner for op in operations[operations.index(load) : last + 1] for inner in op.walk()]


def hazards_in_launch(load: Operation, module: Module) -> set[Value] | None:
    """As `hazards`, for what it reads to stay as it is while any program runs."""
    return None if load.is_volatile else _stored_to(list(module.entry.walk()), load, module)


def may_follow_a_store(load: Operation, module: Module) -> bool:
    """In one program."""
    operations = list(module.entry.walk())
    loops = (op for op in operations if op.name in ("scf.for", "scf.while") and load in op.walk())
    last = list(next(loops, load).walk())[-1]
    return last not in operations or any(op.name == "tt.store" for op in operations[: operations.index(last)])


def _stored_to(operations: list[Operation], load: Operation, module: Module) -> set[Value] | None:
    if any(op.name in _UNKNOWN_WRITES for op in operations):
        return None
    source = _argument_behind(load.operands[0], module)
    targets = {_argument_behind(op.operands[0], module) for op in operations if op.name == "tt.store"}
    if targets and (source is None or targets & {None, source}):
        return None
    return {target for target in targets if target is not None}


def _all_users(value: Value) -> set[Operation] | None:
    """Every operation that may evaluate the value, or None if it escapes to one that is not followed here."""
    found, pending = set(), list(value.users)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            if is_lazy(op) or op.name in _CARRIERS:
                pending += [user for result in op.results for user in result.users]
            elif op.name not in _CONSUMERS:
                return None
    return found


def _enclosing(op: Operation | None, block: Block) -> Operation | None:
    while op is not None and op.block is not block:
        op = op.block.parent if op.block else None
    return op


def _argument_behind(pointer: Value, module: Module) -> Value | None:
    pointer = _origin(pointer)
    loop = pointer.block.parent if pointer.definition is None and pointer.block else None
    if loop is not None and loop.name == "scf.for":
        # A pointer that a loop only moves.
        body = loop.regions[0][0]
        slot = body.arguments.index(pointer) - 1
        if _origin(body.terminator.operands[slot]) is pointer:
            return _argument_behind(loop.operands[3 + slot], module)
    return pointer if pointer in module.entry.regions[0][0].arguments else None


def _origin(pointer: Value) -> Value:
    while pointer.definition is not None and pointer.definition.name in _KEEP_THEIR_TARGET:
        pointer = pointer.definition.operands[0]
    return pointer
