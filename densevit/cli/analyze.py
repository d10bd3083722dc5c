"""Analyse trained models side by side: spectra, variance, CKA, attention, Hessian, lesions and more.

Writes report.html, which needs no other file, and its numbers as results.json.
"""

from argparse import ArgumentParser, Namespace
from math import isfinite
from pathlib import Path

from densevit.analysis.catalogue import ANALYSES, QUICK
from densevit.cli._options import add_cfg_options, prepare_device
from densevit.errors import UserError
from densevit.files import writable_folder

GROUPS = {"quick": QUICK, "all": list(ANALYSES)}
MOST_BATCHES, MOST_POINTS = 1000, 201


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a trained model's file, CONFIG=WEIGHTS, BACKBONE=WEIGHTS, a backbone such as swin_tiny with "
        "its published weights, or hf:timm/NAME",
    )
    add("--data-root", metavar="DIR", help="the data set's folder, in place of the configs'")
    add("--out", type=Path, required=True, metavar="DIR", help="a folder that holds no report yet")
    add(
        "--analyses",
        nargs="+",
        choices=[*GROUPS, *ANALYSES],
        default=["quick"],
        metavar="NAME",
        help=f"quick (the default: {', '.join(QUICK)}), any of those, "
        f"{', '.join(name for name in ANALYSES if name not in QUICK)}, or all",
    )
    add("--images", type=int, metavar="N", help="at most so many (default: 256 for a classifier, else 32)")
    add("--batch-size", type=int, metavar="N", help="(default: 16 for a classifier, else 2)")
    add("--batches", type=int, default=8, metavar="N", help="for the Hessian and the landscape (default: 8)")
    add("--points", type=int, default=21, metavar="N", help="along the landscape's sides; odd (default: 21)")
    add("--weight-decay", type=float, metavar="X", help="of the loss's penalty (default: the config's)")
    add("--whole-branches", action="store_true", help="lesions zero a conv block's branch, not only its 3x3")
    add("--noise-strength", type=float, default=0.7, metavar="X", help="on normalised images (default: 0.7)")
    add("--corruptions", type=Path, metavar="DIR", help="CIFAR-100-C's folder, which fit then scores too")
    add("--seed", type=int, default=0, help="for the choice of images and all other chance (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    _check(args)
    folder = args.out.expanduser()
    if any((folder / name).exists() for name in ("report.html", "results.json")):
        raise UserError(f"{folder} already holds a report. Delete it, or give --out another folder.")

    import torch

    from densevit.analysis.corruptions import read_corruptions
    from densevit.analysis.loading import load_subject, split_model
    from densevit.analysis.report import write_report
    from densevit.analysis.study import Study
    from densevit.engine.session import session

    models = list(dict.fromkeys(args.models))
    for model in models:  # a slip in the last one should not wait for the first one's download
        split_model(model)
    corruptions = read_corruptions(args.corruptions.expanduser()) if args.corruptions else {}
    device = prepare_device(args)
    writable_folder(folder)

    with session():
        sampling = dict(images=args.images, batch_size=args.batch_size, seed=args.seed)
        subjects = [
            load_subject(model, args.data_root, device, args.cfg_options, **sampling) for model in models
        ]
        options = ("batches", "points", "weight_decay", "whole_branches", "noise_strength")
        study = Study(subjects, corruptions=corruptions, **{name: getattr(args, name) for name in options})
        try:
            study.run([name for chosen in args.analyses for name in GROUPS.get(chosen, [chosen])])
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Give a smaller --batch-size, or fewer models."
            ) from error
        finally:
            if skipped := study.skipped():
                print(f"Not every model suits {', '.join(skipped)}. The report says why.")
            if study.results:  # hours of finished analyses outlive an interruption
                print(f"Wrote {write_report(study, folder)}")


def _check(args: Namespace) -> None:
    if any(count is not None and count < 1 for count in (args.images, args.batch_size)) or args.seed < 0:
        raise UserError("--images and --batch-size are 1 or more, and --seed is 0 or more.")
    if not 1 <= args.batches <= MOST_BATCHES:
        raise UserError(f"--batches is from 1 to {MOST_BATCHES}.")
    if not 3 <= args.points <= MOST_POINTS or args.points % 2 == 0:
        raise UserError(f"--points is odd, so that the weights lie on the grid, and from 3 to {MOST_POINTS}.")
    if not all(isfinite(value) and value >= 0 for value in (args.weight_decay or 0, args.noise_strength)):
        raise UserError("--weight-decay and --noise-strength are 0 or more.")
