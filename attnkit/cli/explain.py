"""`attnkit explain`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnkit.cli.options import words
from attnkit.cli.output import AsJson, print_json, print_line, print_table
from attnkit.errors import InputError

if TYPE_CHECKING:
    from attnkit.dispatch.decision import Decision


def _size(text: str) -> Any:
    return typer.Option(min=1, max=2**40, metavar="N", help=text)


def explain(
    arch: Annotated[
        str | None, typer.Option(help="sm90, gfx942, H100, mps, ... Default: this machine's.")
    ] = None,
    units: Annotated[int | None, _size("Compute units. Default: a typical card's.")] = None,
    op: Annotated[
        str,
        typer.Option(help="forward, backward, paged, append, mla_decode, mla_preprocess or merge."),
    ] = "forward",
    batch: Annotated[int, _size("Sequences.")] = 2,
    heads: Annotated[int, _size("Query heads.")] = 32,
    kv_heads: Annotated[int | None, _size("Default: as many as query heads.")] = None,
    q_len: Annotated[int | None, _size("Default: 4096, or 1 for decoding ops.")] = None,
    kv_len: Annotated[int | None, _size("Default: as the queries, or 4096 for decoding.")] = None,
    head_dim: Annotated[int | None, _size("Default: 128, or 576 for MLA.")] = None,
    value_dim: Annotated[int | None, _size("Default: the head dim, or 512 for MLA.")] = None,
    page_size: Annotated[int | None, _size("Default: 16, or 64 for MLA.")] = None,
    dtype: Annotated[str, typer.Option(help="The queries' dtype.")] = "bfloat16",
    kv_dtype: Annotated[str | None, typer.Option(help="Default: the queries'.")] = None,
    has: Annotated[
        list[str] | None, typer.Option(help="Features, comma-separated: causal,dropout")
    ] = None,
    policy: Annotated[str | None, typer.Option(help="A built-in policy or a file.")] = None,
    backend: Annotated[str | None, typer.Option(help="The only backend to permit.")] = None,
    knob: Annotated[list[str] | None, typer.Option(help="A knob: block_m=64")] = None,
    as_json: AsJson = False,
) -> None:
    """Say who would run a call and why, on any device."""
    from attnkit.dispatch.decision import decide
    from attnkit.dispatch.shapes import make_problem, named_device

    problem = make_problem(
        named_device(arch, units),
        op=op,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        value_dim=value_dim,
        page_size=page_size,
        dtype=dtype,
        kv_dtype=kv_dtype,
        features=words(has),
    )
    decision = decide(problem, backend, policy, dict(map(_pair, words(knob))))
    if as_json:
        print_json(decision.as_dict())
    else:
        print_decision(decision)


def print_decision(decision: "Decision") -> None:
    from attnkit.dispatch.facts import describe

    print_line(describe(decision.problem), bold=True)
    print_line()
    print_table(("choice", "value", "made by"), decision.choices())
    others = [(name, "could run it") for name in decision.alternatives]
    others += decision.verdicts()
    if others:
        print_line()
        print_table(("other backend", "verdict"), others)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--knob is {text!r}; it must be NAME=VALUE, such as block_m=64")
    return name.strip(), value.strip()
