"""Write a config that stands alone, for another backbone or for your own data."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from densevit.cli._options import CONFIG_HELP, add_cfg_options
from densevit.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"the config to start from: {CONFIG_HELP}")
    parser.add_argument("--backbone", metavar="NAME", help="such as mpvit_small, swin_tiny or pvtv2_b2")
    parser.add_argument(
        "--data-root", metavar="DIR", help="a folder of COCO-format data, of images and masks, or of classes"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help="the new config, such as my.py"
    )
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    from densevit.adapt.backbone_swap import swap_backbone
    from densevit.adapt.checks import survey_config
    from densevit.adapt.for_data import adapt_to_data
    from densevit.configure.loading import load_config
    from densevit.configure.writing import check_new, write_config
    from densevit.console import printable
    from densevit.data.findings import Findings, describe

    check_new(args.out)
    config = load_config(args.config, args.cfg_options)
    changes, findings = [], Findings()
    if args.backbone:
        changes += swap_backbone(config, args.backbone)
    if args.data_root:
        changes += adapt_to_data(config, args.data_root)
        findings = survey_config(config, ("train", "val"))[1]
    write_config(
        config, args.out, [f"Written by `densevit init` from {args.config}.", *(f"- {c}" for c in changes)]
    )
    for change in changes:
        print(f"- {printable(change)}")
    for note in describe(findings.notes):
        print(f"note: {note}")
    name = shlex.quote(str(args.out))
    if findings.faults:
        faults = "\n".join(describe(findings.faults))
        raise UserError(f"{faults}\nWrote {args.out}. Mend these faults, then run `densevit check {name}`.")
    print(f"Wrote {args.out}. Look at the data with `densevit check {name}`, or run `densevit train {name}`.")
