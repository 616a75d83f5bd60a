"""A **key** is the text by which PyTorch's graphs name a call of ours. It holds the whole call, as data.

A key has the number of its format, the release that wrote it, a checksum, and then JSON:

    tilewise 1 0.1.0 5c1f09aa {"call":"function","name":"softmax",...}

The release is there because PyTorch caches by a graph's text, and another release may lay results out
otherwise. In the JSON, a list stands for a tuple, and an object for any other value:

>>> from tilewise.primitives.graph.views import Transpose
>>> to_data((Transpose((1, 0)), ...))
[{'class': 'node.Transpose', 'fields': {'order': [1, 0]}}, {'name': '...'}]

A value that is not data, such as a user's function, is **local**: the key has a random token for it, which
only the process that wrote the key can look up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import re
import secrets
import struct
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import DataType, data_type
from ..memory.errors import Error, InvalidArguments, Unimplemented
from ..memory.symbolic import Size
from .traced_type import TracedType
from .vocabulary import name_of, vocabulary

# Raise this when a key must mean something else, and keep reading the keys of each earlier format.
FORMAT = 1
_HEADER = re.compile(r"tilewise (\d{1,9}) (\S+) (.*)", re.DOTALL)

_local_values: dict[str, object] = {}  # by token; a graph that names one may be run at any time


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def write_key(data: dict[str, Any]) -> str:
    """Return the key that holds some data."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    release = sys.modules[__name__.partition(".")[0]].__version__
    return f"tilewise {FORMAT} {release} {_checksum(text)} {text}"


def read_key(key: str) -> dict[str, Any]:
    """Return the data of a key. Call this, and take the data apart, inside `reading_a_key`."""
    header = _HEADER.fullmatch(key)
    if header is None:
        raise InvalidArguments(
            f"{key!r:.80} is not the key of a call; it is damaged, or older than keys that can be stored"
        )
    number, release, rest = header.groups()
    if int(number) > FORMAT:
        raise Unimplemented(
            f"this call was recorded by Tilewise {release} in format {number}, and the newest that this "
            f"release reads is {FORMAT}; upgrade Tilewise"
        )
    checksum, _, text = rest.partition(" ")
    if checksum != _checksum(text):
        raise ValueError("its checksum is wrong")
    return json.loads(text)


@contextlib.contextmanager
def reading_a_key() -> Iterator[None]:
    """Turn whatever malformed data makes the block raise into an error of ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InvalidArguments(f"the key of a recorded call is damaged: {error!r:.200}") from error


def local(value: object, description: str) -> dict[str, Any]:
    """Return data that stands for a value in this process only. Its token is new each time."""
    token = secrets.token_hex(8)
    _local_values[token] = value
    return {"local": token, "is": description}


def holds_a_local_value(key: str) -> bool:
    return '{"local":' in key


def _local_value(data: dict[str, Any]) -> Any:
    if data["local"] not in _local_values:
        raise Unimplemented(
            f"this call holds {data['is']}, which is not stored with a program; "
            "it runs only in the process that recorded it"
        )
    return _local_values[data["local"]]


def _description(value: object) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return f"the function {name}" if isinstance(name, str) else f"an object of class {type(value).__name__}"


def field_defaults(kind: Any) -> dict[str, Any]:
    """Return each field of a dataclass or a named tuple, with its default or else `dataclasses.MISSING`."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.default for field in dataclasses.fields(kind)}
    return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}


def _record_data(record: Any, name: str, sizes: list[Size] | None) -> dict[str, Any]:
    """Return a node or an option without the fields that have their defaults, so a class may gain more."""
    fields = {}
    for field, default in field_defaults(type(record)).items():
        value = getattr(record, field)
        if type(value) is not type(default) or value != default:
            fields[field] = to_data(value, sizes)
    return {"class": name, "fields": fields}


def to_data(value: Any, sizes: list[Size] | None = None) -> Any:
    """Return a value as JSON can hold it. Each `Size` is appended to `sizes`, and written as its place."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, DataType):
        return {"dtype": str(value.canonical if isinstance(value, TracedType) else value)}
    if isinstance(value, np.generic):
        return to_data(value.item())
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"bits": struct.pack(">d", value).hex()}
    if isinstance(value, Size) and sizes is not None:
        sizes.append(value)
        return {"size": len(sizes) - 1}
    if type(value) in (tuple, list):
        items = [to_data(item, sizes) for item in value]
        return items if type(value) is tuple else {"list": items}
    if name := name_of(value):
        return {"name": name}
    if name := name_of(type(value)):
        return _record_data(value, name, sizes)
    if type(value) is functools.partial and not value.keywords:
        return {"partial": to_data((value.func, *value.args), sizes)}
    if isinstance(value, int | str | tuple) and not hasattr(value, "_fields"):  # such as a `torch.Size`
        return to_data(_as_built_in(value), sizes)
    with contextlib.suppress(InvalidArguments):  # It may be another library's name for a type.
        return to_data(data_type(value))
    return local(value, _description(value))


def _as_built_in(value: int | str | tuple[Any, ...]) -> Any:
    """Return an instance of a subclass, such as a member of an enumeration, as one of the built-in class."""
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else tuple(value)


def from_data(data: Any, sizes: Sequence[int] = ()) -> Any:
    """Return the value that `to_data` was given, with `sizes` in the places of its `Size`s."""
    if isinstance(data, list):
        return tuple(from_data(item, sizes) for item in data)
    if not isinstance(data, dict):
        return data
    match data:
        case {"class": name, "fields": fields} if isinstance(kind := vocabulary()[name], type):
            return kind(**{field: from_data(value, sizes) for field, value in fields.items()})
        case {"name": name}:
            return vocabulary()[name]
        case {"dtype": name}:
            return data_type(name)
        case {"bits": digits}:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case {"size": place}:
            return sizes[place]
        case {"list": items}:
            return list(from_data(items, sizes))
        case {"partial": items}:
            return functools.partial(*from_data(items, sizes))
        case {"local": _}:
            return _local_value(data)
    raise ValueError(f"{data} is not a value")
