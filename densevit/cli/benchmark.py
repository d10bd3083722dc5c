"""Measure the size, work, time and memory of configs, models' files and backbones, beside a peer.

Steps run on random images with random weights, so no data is needed. With --data-root or --weights, each
model is also scored on its test data, and a name stands for its published weights. Writes benchmark.json,
benchmark.md and benchmark.png.
"""

import sys
from argparse import ArgumentParser, Namespace
from itertools import zip_longest
from pathlib import Path

from densevit.cli._measuring import add_measuring, positive, setting_from
from densevit.cli._options import CONFIG_HELP, WEIGHTS_HELP, add_cfg_options
from densevit.errors import UserError, first_line
from densevit.files import writable_folder, write_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="MODEL",
        help=f"a model's file, a backbone's name, or a config: {CONFIG_HELP}",
    )
    parser.add_argument("--against", metavar="MODEL", help="a peer, which runs as stock mmengine runs it")
    parser.add_argument("--weights", nargs="+", default=[], help=f"one for each MODEL: {WEIGHTS_HELP}")
    parser.add_argument("--data-root", metavar="DIR", help="the data set's folder, to score on")
    parser.add_argument("--only", choices=["training", "prediction"], help="measure one kind of step")
    parser.add_argument("--size", nargs=2, type=positive, metavar=("HEIGHT", "WIDTH"), help="of the images")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="default: 2 to train, 1 to predict")
    add_cfg_options(parser)
    add_measuring(parser, "work_dirs/benchmark")


def run(args: Namespace) -> None:
    from densevit.benchmark.comparison import Job, check_comparable, compare, score
    from densevit.benchmark.entries import open_entry
    from densevit.benchmark.plot import plot
    from densevit.benchmark.tables import benchmark_table, conditions

    if args.weights and len(args.weights) != len(args.configs):
        raise UserError(
            f"Give --weights one file for each of the {len(args.configs)} models, in their order."
        )
    pairs = zip_longest(args.configs, args.weights)
    entries = [open_entry(name, weights, args.data_root, args.cfg_options) for name, weights in pairs]
    against = open_entry(args.against) if args.against else None
    configs, peer, peer_name = [entry.config for entry in entries], None, None
    if against:
        peer, peer_name = against.config, against.name
    size = tuple(args.size) if args.size else None
    setting = setting_from(args)
    jobs = [
        Job(setting, args.precision, training, args.batch_size or (2 if training else 1), size)
        for training in (True, False)
    ]
    jobs = [job for job in jobs if args.only in (None, job.name)]
    check_comparable(entries, against, jobs)
    out = writable_folder(args.out)

    stems = [entry.name for entry in entries]
    names = stems if len(set(stems)) == len(stems) else args.configs
    results: list[dict] = [dict(name=name, scores={}, steps={}) for name in names]
    # Scores come first: wrong weights or missing data should fail before minutes of timing.
    for index, entry in enumerate(entries):
        if entry.weights:
            folder = out / "scores" / f"{index + 1}_{Path(entry.name).stem}"
            results[index] |= score(entry.config, entry.weights, args.device, args.precision, folder)
    for index, (config, result) in enumerate(zip(configs, results, strict=True), 1):
        for job in jobs:
            print(f"[{index}/{len(configs)}] {names[index - 1]}: {job.name}", file=sys.stderr)
            try:
                result["steps"][job.name] = compare(config, peer, job)
            except (ValueError, RuntimeError) as error:  # out of memory, or too few values for a layer
                raise UserError(
                    f"Could not measure {job.name} for {result['name']}: {first_line(error)}. "
                    "Check the configs, or try another --size or --batch-size."
                ) from error

    described = {key: value for key, value in setting.describe().items() if key != "precision"}
    text = f"{benchmark_table(results, peer_name)}\n\n{conditions(described)}\n"
    report = dict(setting=described, peer=peer_name, configs=results)
    write_json(out / "benchmark.json", report)
    (out / "benchmark.md").write_text(text, encoding="utf-8")
    plot(results, peer_name, out / "benchmark.png")
    print(f"{text}Wrote benchmark.json, benchmark.md and benchmark.png in {out}")
