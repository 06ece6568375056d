"""`attnkit backends`."""

from typing import Annotated

import typer

from attnkit.cli.output import AsJson, print_json, print_line, print_table


def backends(
    arch: Annotated[
        str | None, typer.Option(help="gfx942, sm90, cpu, ... Default: this machine's.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the support tables, as the docs have them.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the backends and what each can run."""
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
    rows = [
        (b.name, "yes" if b.available else "no", "; ".join(filter(None, [b.reason, b.note])))
        for b in listed
    ]
    print_table(("backend", "available", "note"), rows)
    print_line()
    # Six columns would wrap every cell of a terminal to a few letters.
    takes = [
        (name, op, f"on {chips}: {dtypes}\nsizes: {sizes}\nfeatures: {features}")
        for name, op, chips, dtypes, sizes, features in support.rows(listed)
    ]
    print_table(("backend", "op", "takes"), takes)
    print_line()
    gaps = [
        (name, f"{reason} ({ops}{'' if chips == 'any' else f' on {chips}'})")
        for name, ops, chips, reason in support.exclusions(listed)
    ]
    print_table(("backend", "exception"), gaps)
