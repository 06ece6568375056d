"""Packs the plain C++ structs that kernels take as parameters."""

import struct

POINTER = struct.Struct("P").pack
FLOAT = struct.Struct("f").pack
INT = struct.Struct("i").pack


class Struct:
    """A struct's fields, as `"name:code name:code"` with the codes of the `struct` module."""

    def __init__(self, name: str, fields: str) -> None:
        self.name = name
        self._names, self._codes = zip(*(field.split(":") for field in fields.split()), strict=True)
        widest = max(self._codes, key=struct.calcsize)
        self._layout = struct.Struct(f"{''.join(self._codes)}0{widest}")
        self.pack = self._layout.pack
        self.zeros = bytes(self._layout.size)

    def assertions(self) -> str:
        """C++ that compiles only if the struct has this layout."""
        checks = [f"sizeof({self.name}) == {self._layout.size}"]
        for index, (field, code) in enumerate(zip(self._names, self._codes, strict=True)):
            offset = struct.calcsize(f"{''.join(self._codes[:index])}0{code}")
            member = f"(({self.name} *)0)->{field}"
            checks += [
                f"__INTADDR__(&{member}) == {offset}",
                f"sizeof({member}) == {struct.calcsize(code)}",
            ]
        return "".join(f"static_assert({check});\n" for check in checks)
