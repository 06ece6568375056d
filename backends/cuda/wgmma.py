"""Writes the `wgmma` wrappers, whose inline assembly must name every accumulator register."""

from collections.abc import Iterable

_PTX_TYPES = {"Float16": "f16", "BFloat16": "bf16", "Float8E4m3": "e4m3", "Float8E5m2": "e5m2"}


def wgmma_source(element: str, widths: Iterable[int]) -> str:
    """C++ for `Wgmma<element, width>::run`, with A in shared memory or in registers."""
    return "".join(_specialisation(element, width) for width in sorted(set(widths)))


def _specialisation(element: str, width: int) -> str:
    count = width // 2
    ptx_type = _PTX_TYPES[element]
    # A step sums 32 bytes. Only 16-bit operands can be transposed.
    depth = 32 if element.startswith("Float8") else 16
    sums = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    b, add, transpose_b, *a = (f"%{count + index}" for index in range(7))

    def body(left: str, transposes: str, inputs: str) -> str:
        options = f"1, 1, {transposes}" if depth == 16 else "1, 1"
        return (
            f'asm volatile("{{.reg .pred add; setp.ne.b32 add, {add}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{ptx_type}.{ptx_type} "
            f'{{{sums}}}, {left}, {b}, add, {options};}}" : {outputs} '
            f': "l"(b), "r"(int(add)), "n"(int(kTransposeB)), {inputs});'
        )

    registers = ", ".join(f'"r"(a[{index}])' for index in range(4))
    return f"""
template <> struct Wgmma<{element}, {width}> {{
  template <bool kTransposeA, bool kTransposeB>
  DEVICE static void run(float (&d)[{count}], u64 a, u64 b, bool add) {{
    {body(a[0], f"{a[1]}, {transpose_b}", '"l"(a), "n"(int(kTransposeA))')}
  }}
  template <bool kTransposeB>
  DEVICE static void run(float (&d)[{count}], const u32 (&a)[4], u64 b, bool add) {{
    {body("{" + ", ".join(a) + "}", transpose_b, registers)}
  }}
}};
"""
