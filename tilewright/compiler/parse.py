"""Read a module printed in MLIR's generic form, where every operation has the same syntax."""

from __future__ import annotations

import re

from tilewright.common.errors import CompileError
from tilewright.compiler.frontend import portable_path
from tilewright.compiler.ir import Block, Module, Operation, Type, Value, unescape

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rf"\s+|//[^\n]*|({_STRING}|->|[%^#@!]?[\w$.]+(?:#\d+)?|.)")
_LOCATION_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
# Those of other attributes are only hints, such as how to unroll a loop.
_ANY_ALIAS = re.compile(r"^#\w+ = .*$", re.MULTILINE)
_FILE_LOCATION = re.compile(rf"({_STRING}):(\d+):\d+")
_OPENERS, _CLOSERS = "([{<", ")]}>"


def parse_module(text: str) -> Module:
    """Parse `text`. The entry is the first public function."""
    aliases = dict(_LOCATION_ALIAS.findall(text))
    module = _Parser(_ANY_ALIAS.sub("", text), aliases).operation()
    functions = module.regions[0][0].operations
    entry = next(f for f in functions if f.attributes.get("sym_visibility", '"public"') == '"public"')
    return Module(entry, {function.text("sym_name"): function for function in functions})


def parse_type(text: str) -> Type:
    shape: tuple[int, ...] = ()
    if tile := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        shape, text = tuple(int(extent) for extent in tile[1].split("x")[:-1]), tile[2]
    if pointer := re.fullmatch(r"!tt\.ptr<(\w+)(?:, .*)?>", text):
        text = "*" + pointer[1]
    return Type(text, shape)


class _Parser:
    def __init__(self, text: str, aliases: dict[str, str]) -> None:
        self.source = text
        self.aliases = aliases
        self.lines_of_alias: dict[str, list[str]] = {}
        self.tokens = [match for match in _TOKEN.finditer(text) if match[1]]
        self.position = 0
        # Sibling regions may reuse a name, but a use always follows its own definition.
        self.values: dict[str, Value] = {}
        self.labels: list[dict[str, Block]] = []

    def peek(self) -> str:
        return self.tokens[self.position][1] if self.position < len(self.tokens) else ""

    def take(self) -> str:
        self.position += 1
        return self.tokens[self.position - 1][1]

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            start = self.tokens[min(self.position, len(self.tokens) - 1)].start()
            raise CompileError(f"Cannot read Triton's IR: expected {token!r} at {self.source[start : start + 80]!r}")

    def balanced(self, *stops: str) -> str:
        """The source text up to a closing bracket, or one of `stops`, at this depth."""
        first, depth = self.position, 0
        while depth or not (self.peek() in stops or self.peek() in _CLOSERS):
            token = self.take()
            depth += (token in _OPENERS) - (token in _CLOSERS)
        if first == self.position:
            return ""
        return self.source[self.tokens[first].start() : self.tokens[self.position - 1].end()]

    def items(self, closer: str) -> list[str]:
        found = []
        while not self.accept(closer):
            found.append(self.balanced(","))
            self.accept(",")
        return found

    def operation(self) -> Operation:
        names = self.result_names()
        operation = Operation(unescape(self.take()))
        self.expect("(")
        operation.operands = [self.values[name] for name in self.items(")")]
        for operand in operation.operands:
            operand.users.append(operation)
        if self.accept("["):
            operation.successors = [self.labels[-1].setdefault(label, Block()) for label in self.items("]")]
        if self.accept("<"):
            self.expect("{")
            self.attributes(operation)
            self.expect(">")
        if self.accept("("):
            while not self.accept(")"):
                operation.regions.append(self.region(operation))
                self.accept(",")
        if self.accept("{"):
            self.attributes(operation)
        for token in ":(":
            self.expect(token)
        self.items(")")
        self.expect("->")
        types = self.items(")") if self.accept("(") else [self.balanced("loc")]
        for name, type_text in zip(names, types, strict=True):
            self.values[name] = Value(parse_type(type_text), operation)
            operation.results.append(self.values[name])
        operation.location = self.location() or operation.location
        return operation

    def result_names(self) -> list[str]:
        names: list[str] = []
        while self.peek().startswith("%"):
            name = self.take()
            names += [f"{name}#{i}" for i in range(int(self.take()))] if self.accept(":") else [name]
            if not self.accept(","):
                self.expect("=")
        return names

    def attributes(self, operation: Operation) -> None:
        for item in self.items("}"):
            name, _, value = item.partition(" = ")
            operation.attributes[name] = value

    def region(self, parent: Operation) -> list[Block]:
        self.expect("{")
        self.labels.append({})
        blocks = []
        while not self.accept("}"):
            block = self.block_header() if self.peek().startswith("^") else Block()
            block.parent = parent
            while self.peek() != "}" and not self.peek().startswith("^"):
                operation = self.operation()
                operation.block = block
                for result in operation.results:
                    result.block = block
                block.operations.append(operation)
            blocks.append(block)
        self.labels.pop()
        return blocks

    def block_header(self) -> Block:
        block = self.labels[-1].setdefault(self.take(), Block())
        if self.accept("("):
            while not self.accept(")"):
                name = self.take()
                self.expect(":")
                self.values[name] = Value(parse_type(self.balanced("loc", ",")), block=block)
                block.arguments.append(self.values[name])
                self.location()
                self.accept(",")
        self.expect(":")
        return block

    def location(self) -> str | None:
        if not self.accept("loc"):
            return None
        self.expect("(")
        text = self.balanced()
        self.expect(")")
        lines = self.source_lines(text)
        # A call site lists the innermost line first. Lines inside Triton's own library help nobody.
        return next((line for line in lines if "/triton/language/" not in line), lines[0] if lines else None)

    def source_lines(self, location: str) -> list[str]:
        if place := _FILE_LOCATION.match(location):
            return [f"{portable_path(unescape(place[1]))}:{place[2]}"]
        references = re.findall(r"#loc\d*", re.sub(_STRING, "", location))
        for alias in references:
            if alias not in self.lines_of_alias:
                self.lines_of_alias[alias] = self.source_lines(self.aliases.get(alias, ""))
        return [line for alias in references for line in self.lines_of_alias[alias]]
