"""Finds the data in a dataset's attributes, and leaves out whatever may be a cache or a counter.

Fingerprints are made of what is found here, so what counts must not change between releases. Nor may it depend on
anything that a pickle loses, such as a memmap's mode or its file, or on the version of Python.
"""

import dis
import re
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, MemberDescriptorType
from typing import Any

import numpy as np

from raysample._checks import is_instance

_ARRAYS = {"x", "y", "xs", "ys", "data", "array", "inputs", "features", "images", "targets", "labels", "ids"}
_TEXTS = {"tokens", "token_ids", "input_ids", "text", "texts", "sentences", "sequences", "documents"}
_DATASETS = {"dataset", "data", "ds", "base", "inner", "source", "wrapped"}
_TRANSIENT = re.compile(r"cache|current|last|buffer|scratch")
_CONSTRUCTORS = {"__init__", "__post_init__", "__setstate__"}
_MUTATORS = {"append", "extend", "insert", "pop", "clear", "update", "sort", "shuffle", "fill", "fill_", "copy_"}
_COMPREHENSION_STARTS = {(f"BUILD_{kind}", "SWAP") for kind in ("LIST", "SET", "MAP")}
_TABLES = [("pyarrow", "Table"), ("pyarrow", "Array"), ("pyarrow", "ChunkedArray"), ("datasets", "Dataset")]


def stored(value: Any) -> dict[str, Any]:
    """An object's attributes, in slots too. No property is called: one may load the whole dataset."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def lasting_data(dataset: Any) -> Iterator[Any]:
    """The attributes that hold data, by their type or by their name, and that the dataset's methods leave alone."""
    for name, value in stored(dataset).items():
        is_data = _is_data(name.strip("_").lower(), value) and not _TRANSIENT.search(name.lower())
        if is_data and not _may_change(type(dataset), name):
            yield value


def is_shards(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(isinstance(each, np.memmap) for each in value)


def _is_data(name: str, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and (isinstance(value, np.memmap) or name in _ARRAYS | _TEXTS)
    if is_shards(value) or any(is_instance(value, *kind) for kind in _TABLES):
        return True
    if is_instance(value, "torch", "Tensor"):
        return name in _ARRAYS | _TEXTS and str(value.layout) == "torch.strided"
    if type(value) in (list, tuple):
        return name in _TEXTS
    return name in _DATASETS and all(hasattr(value, needed) for needed in ("__len__", "__getitem__", "__dict__"))


def _may_change(cls: type, name: str) -> bool:
    """Whether a method assigns the attribute, or both names it and changes something in place."""
    if isinstance(getattr(cls, name, None), cached_property):
        return True
    for code in _methods(cls):
        if name in code.co_names:
            steps, in_comprehensions = _instructions(code)
            names = set(code.co_names) - (_names_in(in_comprehensions) - _names_in(steps))
            stores = {(step.opname, step.argval) for step in steps if step.opname.startswith("ST")}
            is_stored = stores & {("STORE_ATTR", name), ("STORE_SUBSCR", None), ("STORE_SLICE", None)}
            if name in names and (is_stored or names & _MUTATORS):
                return True
    return False


def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """A function's own, and those of its comprehensions, which Python puts among them from 3.12 on."""
    own: list[dis.Instruction] = []
    inlined, end = list[dis.Instruction](), 0
    for step in dis.get_instructions(code):
        if step.offset < end:
            inlined.append(step)
        elif step.opname == "FOR_ITER" and tuple(each.opname for each in own[-2:]) in _COMPREHENSION_STARTS:
            end = step.argval
        elif step.opname not in ("GET_ITER", "EXTENDED_ARG"):
            own.append(step)
    return own, inlined


def _names_in(steps: list[dis.Instruction]) -> set[str]:
    return {step.argval for step in steps if step.opcode in dis.hasname}


def _methods(cls: type) -> Iterator[CodeType]:
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__wrapped__", member)
            if name not in _CONSTRUCTORS and isinstance(code := getattr(function, "__code__", None), CodeType):
                yield code
