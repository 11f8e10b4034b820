"""What can be seen of a Dataset without running it: enough to notice that a folder was prepared from another."""

import dataclasses
import enum
import re
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import xxhash

from raysample import _ray_internals, _ray_plan
from raysample._arrays import Ints, split_by
from raysample._checks import is_instance
from raysample._warnings import warn
from raysample.data.listed_files import file_set, relative_names
from raysample.sources.fingerprint import digest, fingerprint_rows, fingerprint_sequence
from raysample.sources.ray_dataset import fetch, materialize_in_order
from raysample.storage.file_set import FileSet

_SAMPLED_FILES, _SAMPLED_BYTES = 16, 2**15
_DEEPEST = 24
_PLAIN = (NoneType, int, float, complex, str, bytes, range, PurePath, enum.Enum)
_WITH_TEXT = ("pyarrow", "numpy", "datetime", "decimal", "fractions")
"""Modules whose objects say in their repr what they are."""
_TABLES = (("pandas", "DataFrame"), ("pandas", "Series"), ("pyarrow", "Table"), ("pyarrow", "Array"))
_ALWAYS_NAMED = frozenset({"__wrapped__", "name_or_path"})
"""The function under a cache, and what a Hugging Face tokenizer was loaded from."""
_JOB_FOLDER = re.compile(r"""(?<=['"])/[^'"]*/runtime_resources/(working_dir|py_modules)_files/[^/'"]+""")
"""Where Ray unpacks a job's files. It is another place on each cluster, and after any change to one of them."""


def origin_of(dataset: Any) -> dict[str, Any]:
    """As plain JSON values."""
    operators = []
    for outline in _ray_plan.outlines(dataset):
        operator = {"name": outline.name, **digests_of(outline.settings)}
        if outline.files:
            operator |= _of_files(file_set(outline.files))
        elif outline.in_memory is not None:
            operator["input"] = _of_rows(outline.in_memory)
        operators.append(operator)
    versions = {"python": sys.version_info, "ray": _ray_internals.ray_version()}
    return {**{name: "{}.{}".format(*version) for name, version in versions.items()}, "operators": operators}


def require_same(old: Mapping[str, Any], new: Mapping[str, Any], where: str) -> None:
    """Refuse another pipeline or input, and warn of input that has only been written again."""
    advice = "Prepare this one to a new URI, or remove the folder. To use its rows as they are, call prepare(None, uri)"
    other_input = advice
    if (then := _versions(old)) != _versions(new):
        advice = f"It was prepared on {then}, and this is {_versions(new)}, which alone can be the cause. {advice}"
    names = [" -> ".join(operator["name"] for operator in origin["operators"]) for origin in (old, new)]
    if names[0] != names[1]:
        raise ValueError(f"{where} was prepared from another pipeline, {names[0]}, and this is {names[1]}. {advice}")
    for was, now in zip_longest(old["operators"], new["operators"]):
        name = now["name"]
        if was.get("input") != now.get("input"):
            sizes = f": {was['size']} then, and {now['size']} now" if was.get("size") != now.get("size") else ""
            raise ValueError(f"{where} was prepared from other input to {name}{sizes}. {other_input}")
        # Another Python compiles the same function to other code.
        if old["python"] == new["python"] and was["code"] != now["code"]:
            raise ValueError(f"{where} was prepared from another pipeline: the code of {name} has changed. {advice}")
        if was["values"] != now["values"]:
            raise ValueError(
                f"{where} was prepared from another pipeline: {name} has other arguments, or its function uses other "
                f"values. {advice}"
            )
        if was["code"] != now["code"]:
            warn(
                f"{where} was prepared on Python {old['python']}, so a change to the code of {name} cannot be noticed, "
                "and its rows are used. If that code has changed, prepare to a new URI"
            )
        if was.get("times") != now.get("times"):
            warn(
                f"the files of {name} have been written or copied since {where} was prepared. Their names, their sizes "
                "and a sample of their bytes are the same, so its rows are used. If the files have changed, prepare to "
                "a new URI"
            )


def _versions(origin: Mapping[str, Any]) -> str:
    """The releases of raysample that did not record Ray's version ran only on 2.61."""
    return f"Ray {origin.get('ray', '2.61')} and Python {origin['python']}"


def digests_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """One of the code of the functions among these values, and one of all else, with what those functions refer to."""
    names = _ALWAYS_NAMED
    while True:  # An object may be met before the code that reads it, and its methods name further attributes.
        text = (walk := _Walk(names)).text(dict(settings))
        if walk.names_met == names:
            values = xxhash.xxh3_64_hexdigest(_JOB_FOLDER.sub("", text).encode(errors="surrogatepass"))
            return {"values": values, "code": digest(sorted(walk.code))}
        names = frozenset(walk.names_met)


def _of_files(files: FileSet) -> dict[str, str]:
    def ends(file: int) -> tuple[bytes, bytes]:
        size = files.sizes.item(file)
        count = min(size, _SAMPLED_BYTES)
        return files.read(file, 0, count), files.read(file, size - count, count)

    sampled = np.unique(np.linspace(0, len(files) - 1, min(len(files), _SAMPLED_FILES)).astype(int)).tolist()
    with ThreadPoolExecutor(_SAMPLED_FILES) as threads:
        content = digest(relative_names(files), files.sizes, list(threads.map(ends, sampled)))
    size = f"{len(files):,} files of {files.sizes.sum():,} bytes"
    return {"input": content, "size": size, "times": digest(files.modified)}


def _of_rows(dataset: Any) -> str:
    blocks = _ray_internals.counted_blocks(materialize_in_order(dataset))
    edges = np.cumsum([0, *(rows for _, rows in blocks)])

    def read(rows: Ints) -> list[Any]:
        """The rows ascend. One block at a time is held."""
        found = []
        for block, where in split_by(np.searchsorted(edges, rows, side="right") - 1)[0] if len(rows) else ():
            table = _ray_internals.block_as_arrow(fetch([blocks[block][0]])[0])
            found += _ray_internals.take_rows(table, rows[where] - edges[block]).to_pylist()
        return [_Walk().text(row) for row in found]

    return fingerprint_rows(int(edges[-1]), read)


class _Walk:
    """Spells values out as text that is the same in every process.

    Of an object or a module, only the attributes count that the user's code names: a function that reads `args.length`
    does not change with `args.steps`. What a library's functions do is not looked into.
    """

    def __init__(self, names: frozenset[str] = _ALWAYS_NAMED) -> None:
        self.code: list[str] = []
        self.names_met = set(names)
        """Also those in the code that this walk has come across, which count in the next."""
        self._names = names
        self._open: set[int] = set()
        self._functions: dict[int, str] = {}

    def text(self, value: Any, depth: int = _DEEPEST) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if not depth or id(value) in self._open:
            return "..."
        self._open.add(id(value))
        try:
            return self._text(value, depth - 1)
        finally:
            self._open.remove(id(value))

    def _text(self, value: Any, depth: int) -> str:
        inner, kind = partial(self.text, depth=depth), type(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(map(inner, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(inner, value)))}}}"
        if isinstance(value, dict):
            return f"{{{','.join(sorted(f'{inner(key)}:{inner(item)}' for key, item in value.items()))}}}"
        if isinstance(value, np.ndarray) or is_instance(value, "torch", "Tensor"):
            return digest(value)
        if any(is_instance(value, *table) for table in _TABLES):
            return str(fingerprint_sequence(value))
        if isinstance(value, re.Pattern):
            return inner((value.pattern, value.flags))
        if isinstance(value, partial):
            return inner((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return inner((value.__func__, value.__self__))
        if isinstance(value, BuiltinFunctionType | MethodDescriptorType):
            return value.__qualname__ + inner(getattr(value, "__self__", None))
        if isinstance(value, property):
            return inner(value.fget)
        if isinstance(value, FunctionType):
            if id(value) not in self._functions:
                self._functions[id(value)] = self._function(value, depth)
            return self._functions[id(value)]
        if isinstance(value, ModuleType):
            return value.__name__ + ("" if _is_installed(value) else inner(self._named(vars(value))))
        if isinstance(value, type):
            return value.__name__ + inner(_members(value))
        if kind.__module__.partition(".")[0] in _WITH_TEXT and " at 0x" not in (shown := repr(value)):
            return shown
        fields = dict(getattr(value, "__dict__", {}))
        if kind.__module__.startswith("ray.data."):
            if dataclasses.is_dataclass(value):
                fields = {each.name: fields.get(each.name) for each in dataclasses.fields(value) if each.compare}
            return kind.__name__ + inner(fields)
        if dataclasses.is_dataclass(value):  # It may have slots.
            fields |= {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        if callable(value):
            return inner((kind, self._named(fields)))
        return kind.__name__ + inner(self._named(_members(kind) | fields))

    def _named(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: item for name, item in attributes.items() if name in self._names}

    def _function(self, function: FunctionType, depth: int) -> str:
        cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)[-8:]]
        if _is_installed(function):
            return function.__name__ + (self.text(cells, depth) if cells else "")
        names = {name for code in _code_in(function.__code__) for name in code.co_names}
        self.names_met |= names
        for code in _code_in(function.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            constants = [None if each is function.__doc__ else each for each in constants]
            self.code.append(digest(code.co_code, code.co_names, self.text(constants)))
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        return self.text([function.__defaults__, function.__kwdefaults__, cells, used], depth)


def _is_installed(value: Any) -> bool:
    """Whether it comes from a library, whose upgrades make no other pipeline."""
    module = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    is_library = "site-packages" in path or "dist-packages" in path
    return module != "__main__" and (is_library or module.partition(".")[0] in sys.stdlib_module_names)


def _members(kind: type) -> dict[str, Any]:
    """The methods and constants of a class, with those that it inherits from the user's other classes."""
    bases = [base for base in reversed(kind.__mro__) if not _is_installed(base)]
    members = {name: getattr(item, "__func__", item) for base in bases for name, item in vars(base).items()}
    return {name: item for name, item in members.items() if isinstance(item, FunctionType) or name[0] != "_"}


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)
