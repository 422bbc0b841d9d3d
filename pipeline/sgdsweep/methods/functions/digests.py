"""Hash a snapshot: each function's body, and every value that it reads."""

import ast
import dis
import functools
import hashlib
import linecache
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from sgdsweep.methods.functions.snapshot import get_members, is_namespace, is_snapshot

# These instructions compute nothing. Whether they appear depends on the rest of the module.
_PADDING = ("PUSH_NULL", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "COPY_FREE_VARS")
_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "ctx", "kind", "type_comment")


def compute_syntax_digest(function: FunctionType) -> str:
    """Return the hash that a store keeps, which is independent of the version of Python.

    It ignores comments, docstrings, annotations and formatting. A function without source text,
    such as one made by `exec`, is hashed by its bytecode.
    """
    return _hash_snapshot(
        function, lambda code: _describe_syntax(code, code.co_filename) or _describe_bytecode(code)
    )


def compute_bytecode_digest(function: FunctionType) -> str:
    """Return a hash that needs no source text, and holds for one version of Python."""
    return _hash_snapshot(function, _describe_bytecode)


def compute_legacy_digest(function: FunctionType) -> str:
    """Return the hash that stores of sgdsweep 0.3 keep."""
    return _hash_snapshot(function, _describe_legacy_bytecode, is_legacy=True)


def _hash_snapshot(
    root: FunctionType, describe: Callable[[CodeType], object], *, is_legacy: bool = False
) -> str:
    def iter_parts(value: Any) -> Iterator[object]:
        if isinstance(value, np.ndarray):
            yield value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, tuple):
            yield len(value)
            for item in value:
                yield from iter_parts(item)
        elif is_snapshot(value) and not (is_legacy and getattr(value, "is_vectorized", False)):
            code = value.__code__
            yield code.co_varnames[: code.co_argcount], describe(code)
            yield from iter_parts(value.__defaults__) if value is not root else ()
            for item in (value.__kwdefaults__ or {}).items():
                yield from iter_parts(item)
            yield from iter_members(value)
        elif is_namespace(value):
            yield from iter_members(value)
        else:
            yield getattr(value, "__name__", type(value).__name__) if callable(value) else value

    def iter_members(value: Any) -> Iterator[object]:
        members = get_members(value)
        for name in members if is_legacy else sorted(members):
            yield from iter_parts(members[name])

    return hashlib.sha256(repr(list(iter_parts(root))).encode()).hexdigest()[:16]


def _describe_legacy_bytecode(code: CodeType) -> list[object]:
    return [
        (op, _describe_legacy_bytecode(value) if isinstance(value, CodeType) else value)
        for op, value in ((each.opname, each.argval) for each in dis.get_instructions(code))
    ]


def _describe_bytecode(code: CodeType) -> list[object]:
    """Return the instructions without padding, with each jump's target as an index."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]

    def describe_argument(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjump:
            return sum(each.offset < instruction.argval for each in instructions)
        value = instruction.argval
        return _describe_bytecode(value) if isinstance(value, CodeType) else repr(value)

    return [(each.opname, describe_argument(each)) for each in instructions]


@functools.cache
def _describe_syntax(code: CodeType, filename: str) -> object:
    """Return the normalized syntax tree of the body of `code`, or None if it has no source.

    The file may have been edited since it was imported, and a line may hold several lambdas. So
    a definition counts only if it compiles to the same instructions.
    """
    linecache.checkcache(filename)
    try:
        module = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return None
    for node in ast.walk(module):
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        if is_function and getattr(node, "name", "<lambda>") == code.co_name:
            candidate = _compile_definition(node, code.co_freevars)
            if candidate and _describe_bytecode(candidate) == _describe_bytecode(code):
                return _normalize_tree(node.body)  # type: ignore[attr-defined]
    return None


def _compile_definition(node: Any, free_variables: tuple[str, ...]) -> CodeType | None:
    """Return the code of a function's definition, nested in a scope with `free_variables`."""
    module: Any = ast.parse(f"def outer({', '.join(free_variables)}): pass")
    module.body[0].body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    try:
        code = compile(ast.fix_missing_locations(module), "", "exec", dont_inherit=True)
    except SyntaxError:  # a `nonlocal` of another function with that name
        return None
    for _ in range(2):
        code = [each for each in code.co_consts if isinstance(each, CodeType)][-1]
    return code


def _normalize_tree(node: Any) -> object:
    """Return a syntax tree as lists, without the empty fields that new versions of Python add."""
    if isinstance(node, list):
        return [_normalize_tree(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    kept = sorted(fields.keys() - _IGNORED_FIELDS)
    return [type(node).__name__, *((name, _normalize_tree(fields[name])) for name in kept)]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
