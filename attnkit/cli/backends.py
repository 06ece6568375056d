"""`attnkit backends`."""

from typing import Annotated

import typer

from attnkit.cli.output import AsJson, print_json, print_line, print_table


def backends(
    arch: Annotated[
        str | None, typer.Option(help="sm90, gfx942, H100, mps, ... Default: this machine's.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the support tables, as the docs have them.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the backends, and what each can run on this chip."""
    from attnkit.cli import support
    from attnkit.dispatch.shapes import named_device
    from attnkit.dispatch.steering import list_backends

    device = named_device(arch)
    listed = list_backends(device)
    if as_json:
        print_json([support.as_json(backend) for backend in listed])
        return
    if markdown:
        typer.echo(support.markdown(listed))
        return
    print_line(f"On {device.arch}{device.emulation}", bold=True)
    print_line()
    rows = [(b.name, "yes" if b.available else "no", b.reason or b.note) for b in listed]
    print_table(("backend", "available", "note"), rows)
    print_line()
    # A column for each part would wrap every cell of a terminal to a few letters.
    takes = [
        (name, op, f"{dtypes}\nsizes: {sizes}\nfeatures: {features}")
        for name, op, _, dtypes, sizes, features in support.rows(listed, device.arch)
    ]
    print_table(("backend", "op", "takes"), takes)
    exclusions = support.exclusions(listed, device.arch)
    if gaps := [(name, f"{reason} ({ops})") for name, ops, _, reason in exclusions]:
        print_line()
        print_table(("backend", "exception"), gaps)
