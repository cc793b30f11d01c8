"""`ulpwatch devices`."""

from typing import Annotated

import typer

from ulpwatch.cli.output import plain_text, print_json


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False) -> None:
    """Run a small kernel on each backend, and list what works on this host."""
    from ulpwatch.execution.kernels.devices import probe_devices

    found = probe_devices()
    if as_json:
        print_json([device._asdict() for device in found])
        return
    width = max(len(device.route) for device in found)
    for route, works, detail in found:
        print(plain_text(f"{route:{width}}  {'works' if works else 'unavailable':11}  {detail}"))
