"""Find where an AlterNet's attention blocks belong, by its build-up rule.

Trains the plain CNN and then each candidate with the config's recipe, and keeps the scores in search.json in
the work folder. The same command continues a search that was stopped.
"""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import add_config, add_run, prepare_device


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_run(parser)


def run(args: Namespace) -> None:
    from densevit.engine.layout_search import search_layout
    from densevit.ops import backend

    config = api.for_run(
        api.configured(args.config, args.cfg_options, args.data_root), args.work_dir, args.launcher
    )
    prepare_device(args)
    compilation, name = api.switches(args.compile, args.backend, args.eager)
    with backend.using(name):
        search_layout(config, args.device, args.precision, compilation)
