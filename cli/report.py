"""`report`: print what a bug report needs."""

import argparse

from ..dispatch.candidates import triton_fault
from ..display import show
from ..selftest.peers import follow_server
from ..selftest.report import format_report, report
from ..selftest.results import gpus
from .location import add_location_argument, use_location
from .report_fit import fit_of_comfyui


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_location_argument(parser)


def main(args: argparse.Namespace) -> int:
    use_location(args)
    for gpu in gpus()[:1]:
        follow_server(gpu)
    version, left_out = fit_of_comfyui()
    data = report({"ComfyUI": version}, left_out)
    show(args.json, data, format_report(data))
    failed = any(row["failures"] for card in data["gpus"] for row in card["choices"])
    return int(failed or bool(triton_fault()))
