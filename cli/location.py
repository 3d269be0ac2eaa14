"""Where the commands find the server's verdicts."""

import argparse
import sys
from pathlib import Path

from ..dispatch.fingerprint import ROOT
from ..dispatch.store import FOLDER, keep_in
from ..display import BadInput


def add_location_argument(parser: argparse.ArgumentParser) -> None:
    help = "ComfyUI's user directory, if this is not a clone in its custom_nodes or it was moved"
    parser.add_argument("--user-directory", type=Path, metavar="FOLDER", help=help)


def use_location(args: argparse.Namespace) -> None:
    given = args.user_directory
    if given and not given.is_dir():
        raise BadInput(f"{given}: no such folder")
    # The path as typed comes first: the clone may be a link in custom_nodes.
    around = [pack.parent for pack in (Path(sys.argv[0]).absolute(), ROOT) if pack.parent.name == "custom_nodes"]
    user = given or (around[0].parent / "user" if around else None)
    keep_in(user and user / FOLDER)
