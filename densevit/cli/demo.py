"""Train a small MPViT UperNet on generated scenes and draw its predictions. Nothing is downloaded."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from densevit.cli._options import add_cfg_options, add_device, prepare_device
from densevit.errors import UserError

TRAINING_SCENES, UNSEEN_SCENES, SHOWN_SCENES = 400, 48, 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", type=Path, default="work_dirs/demo", metavar="DIR", help="default: work_dirs/demo"
    )
    add_device(parser)
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    from densevit.configure.loading import load_config, shipped_configs
    from densevit.configure.overrides import set_data_root
    from densevit.data.images import list_images
    from densevit.data.scenes import write_scenes
    from densevit.engine.runs import train
    from densevit.engine.training.history import History
    from densevit.inference.demo_picture import demo_picture
    from densevit.inference.folders import predict_files
    from densevit.inference.outputs import plan
    from densevit.inference.predictor import Predictor

    prepare_device(args)
    folder = args.work_dir.expanduser()
    config = load_config(shipped_configs()["demo"], args.cfg_options)
    print(f"Drawing {TRAINING_SCENES} scenes to train on, and {UNSEEN_SCENES} to score on.", flush=True)
    try:
        scenes = write_scenes(folder / "scenes", TRAINING_SCENES, UNSEEN_SCENES)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Give another --work-dir.") from error
    unseen = scenes / "images" / "validation"
    jobs = plan(list_images(unseen)[:SHOWN_SCENES], folder / "predictions")
    set_data_root(config, scenes)
    config.work_dir = os.fspath(folder)

    checkpoint = train(config, args.device, args.precision)

    predictor = Predictor(config, checkpoint, args.device)
    predict_files(predictor, jobs, folder / "predictions")
    demo_picture(predictor).save(folder / "demo.png")
    history = History()
    history.read(folder, config.train_cfg.max_iters)
    again = ["densevit", "predict", "demo", checkpoint, unseen, "--out", folder / "predictions"]
    print(
        f"\n{history.val[-1]['mIoU']:.1f} mIoU on {UNSEEN_SCENES} unseen scenes.\n"
        f"  Checkpoint  {checkpoint}\n"
        f"  Loss curve  {folder / 'curves.png'}\n"
        f"  Pictures    {folder / 'demo.png'} and {folder / 'predictions' / 'overlays'}\n"
        f"Predict the others with: {shlex.join(map(str, again))}"
    )
