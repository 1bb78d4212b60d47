"""Finds the program that judges."""

import os
import shutil
import sys
from pathlib import Path


def program() -> str:
    package = Path(__file__).resolve().parent
    places = (
        os.environ.get("LOCKSTEP"),
        package / "bin" / "lockstep-core",
        "lockstep-core",
        "lockstep",
        package.parents[1] / "lockstep",
    )
    for place in places:
        if place and (found := shutil.which(place)):
            return found
    raise FileNotFoundError(
        "this package has only the recorder; run `pip install .` at the top of the checkout, or set LOCKSTEP to the "
        "program"
    )


def main() -> None:
    """The command `lockstep` of the wheel."""
    os.execv(Path(__file__).parent / "bin" / "lockstep-core", ["lockstep", *sys.argv[1:]])
