"""Predict images, videos or folders, and write overlays, label maps, COCO-format results or pre-labels.

A file that cannot be read is reported and skipped, and the exit status is then 1.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from densevit.cli._options import MODEL_HELP, add_data, add_device, add_eager, prepare_device
from densevit.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGE_FOLDER_OR_VIDEO",
        help="folders include their subfolders; after a config, WEIGHTS come first",
    )
    parser.add_argument(
        "--out", type=Path, default="work_dirs/predictions", metavar="DIR", help="default: %(default)s"
    )
    add_data(parser)
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="SCORE",
        help="draw and pre-label detections from this score up (default: the model's threshold, or 0.3 if it "
        "has none); results.json has them all",
    )
    parser.add_argument(
        "--labels",
        choices=["coco", "yolo", "labelme"],
        help="also write a data set of the images and predictions in DIR/prelabels, to correct and train on",
    )
    parser.add_argument(
        "--window",
        type=int,
        metavar="PIXELS",
        help="cut larger images into square windows of this side, in place of shrinking them whole",
    )
    parser.add_argument(
        "--overlap", type=int, metavar="PIXELS", help="what windows share (default: a quarter of one)"
    )
    add_device(parser)
    add_eager(parser)
    parser.add_argument(
        "--compile",
        action="store_true",
        default="auto",
        help="compile the model's blocks without a trial",
    )


def run(args: Namespace) -> None:
    if args.min_score is not None and not 0 <= args.min_score <= 1:
        raise UserError(f"--min-score is from 0 to 1, not {args.min_score:g}.")

    from densevit.configure.loading import is_model_file
    from densevit.inference.outputs import is_input

    first, *rest = args.images
    weights, images = (None, args.images) if is_model_file(args.config) or is_input(first) else (first, rest)
    if not images:
        raise UserError(f"{first} is no image, video or folder of them. After weights, give the images.")
    prepare_device(args)

    from densevit.engine.session import session
    from densevit.inference.folders import predict_files
    from densevit.inference.outputs import plan
    from densevit.inference.predictor import Predictor
    from densevit.trained import open_model

    out = args.out.expanduser()
    jobs = plan(images, out, prelabels=bool(args.labels))
    with session():
        model = open_model(args.config, weights, args.cfg_options, args.data_root)
        predictor = Predictor(
            *model,
            args.device,
            args.precision,
            args.window,
            args.overlap,
            args.compile,
            eager=args.eager,
            verbose=True,
        )
        failures = predict_files(predictor, jobs, out, args.min_score, args.labels)
    print(f"Wrote the results of {len(jobs) - len(failures)} of {len(jobs)} files to {out}", flush=True)
    if failures:
        raise UserError(f"{len(failures)} skipped, as listed above. The first: {failures[0]}")
