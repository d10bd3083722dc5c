"""Train a small MPViT UperNet on generated scenes and draw its predictions. Nothing is downloaded."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from densevit import api
from densevit.cli._options import add_cfg_options, add_device, prepare_device
from densevit.files import writing_to

TRAINING_SCENES, UNSEEN_SCENES, SHOWN_SCENES = 400, 48, 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", type=Path, default="work_dirs/demo", metavar="DIR", help="default: work_dirs/demo"
    )
    add_device(parser)
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    from densevit.configure.loading import load_config, shipped_configs
    from densevit.data.images import list_images
    from densevit.data.scenes import write_scenes
    from densevit.inference.demo_picture import demo_picture
    from densevit.inference.folders import predict_files
    from densevit.inference.outputs import plan
    from densevit.inference.predictor import Predictor

    prepare_device(args)
    folder = args.work_dir.expanduser()
    config = load_config(shipped_configs()["demo"], args.cfg_options)
    print(f"Drawing {TRAINING_SCENES} scenes to train on, and {UNSEEN_SCENES} to score on.", flush=True)
    with writing_to(folder, "--work-dir"):
        scenes = write_scenes(folder / "scenes", TRAINING_SCENES, UNSEEN_SCENES)
    unseen = scenes / "images" / "validation"
    jobs = plan(list_images(unseen)[:SHOWN_SCENES], folder / "predictions")

    model = api.train(config, data_root=scenes, work_dir=folder, device=args.device, precision=args.precision)

    predictor = Predictor(model, device=args.device)
    predict_files(predictor, jobs, folder / "predictions")
    demo_picture(predictor).save(folder / "demo.png")
    again = ["densevit", "predict", model.checkpoint, unseen, "--out", folder / "predictions"]
    print(
        f"\n{model.scores['mIoU']:.1f} mIoU on {UNSEEN_SCENES} unseen scenes.\n"
        f"  Checkpoint  {model.checkpoint}\n"
        f"  Loss curve  {folder / 'curves.png'}\n"
        f"  Pictures    {folder / 'demo.png'} and {folder / 'predictions' / 'overlays'}\n"
        f"Predict the others with: {shlex.join(map(str, again))}"
    )
