"""C++ structs, declared on the host by their fields' names and types.

Each compile asserts that a kernel's struct has these fields, at these offsets.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform, get_type_hints


class CType(NamedTuple):
    code: str
    """In the letters of the `struct` module."""
    alignment: int
    kind: str = "INTEGER"
    """A FieldKind of kernels/common/params.cuh."""
    length: int | None = None
    """Of an array, which is given as a sequence."""

    @property
    def format(self) -> str:
        return self.code * (self.length or 1)

    @property
    def size(self) -> int:
        return struct.calcsize(f"={self.format}")


Pointer = Annotated[int, CType("Q", 8, "POINTER")]
PointerPair = Annotated[tuple[int, int], CType("Q", 8, "POINTER", 2)]
I32 = Annotated[int, CType("i", 4)]
U32 = Annotated[int, CType("I", 4)]
I64 = Annotated[int, CType("q", 8)]
U64 = Annotated[int, CType("Q", 8)]
Float = Annotated[float, CType("f", 4, "FLOAT")]
TmaDescriptor = Annotated[bytes, CType("128s", 64)]


class Field(NamedTuple):
    path: str
    """Such as "output.bias"."""
    offset: int
    type: CType


@dataclass_transform()
class Struct:
    """A base for classes whose annotations are the types above, or other structs.

    Calling such a class gives no instance, but the packed bytes, since launches are short of time.
    """

    _fields: ClassVar[tuple[Field, ...]]
    _type: ClassVar[CType]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        hints = {name: hint for name, hint in hints.items() if not name.startswith("_")}
        types = {name: _type_of(hint) for name, hint in hints.items()}
        layout, size = "=", 0
        fields: list[Field] = []
        for name, own in types.items():
            offset = size + -size % own.alignment
            layout, size = f"{layout}{offset - size}x{own.format}", offset + own.size
            fields += _leaves(Field(name, offset, own), hints[name])
        alignment = max(own.alignment for own in types.values())
        packer = struct.Struct(f"{layout}{-size % alignment}x")
        cls._fields, cls._type = tuple(fields), CType(f"{packer.size}s", alignment)

        # As in namedtuple: only a real signature takes keywords and defaults quickly.
        defaults = {name: getattr(cls, name) for name in types if hasattr(cls, name)}
        parameters = (f"{name}={name}" if name in defaults else name for name in types)
        values = (f"*{name}" if own.length else name for name, own in types.items())
        source = f"lambda _, {', '.join(parameters)}: _pack({', '.join(values)})"
        cls.__new__ = eval(source, defaults | {"_pack": packer.pack})  # type: ignore[method-assign]


def size_of(kind: type[Struct]) -> int:
    return kind._type.size


def fields_of(kind: type[Struct]) -> tuple[Field, ...]:
    """With those of each nested struct in its place."""
    return kind._fields


def zeroed(kind: type[Struct]) -> Any:
    return bytes(size_of(kind))


def _type_of(hint: Any) -> CType:
    return hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint._type


def _leaves(field: Field, hint: Any) -> Iterator[Field]:
    if not isinstance(hint, type):
        yield field
        return
    for path, offset, own in fields_of(hint):
        yield Field(f"{field.path}.{path}", field.offset + offset, own)
