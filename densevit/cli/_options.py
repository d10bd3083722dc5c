"""Flags that several commands share."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace, _ActionsContainer
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

CONFIG_HELP = "a path, a shipped name such as mpvit_upernet_ade20k, or mmdet::... / mmseg::..."
WEIGHTS_HELP = "a path, a URL, hf:OWNER/NAME or a published model's name"
MODEL_HELP = (
    "a trained model's file, such as best.pth; a published model's name, such as detr_r50_coco; "
    f"or, before WEIGHTS, a config: {CONFIG_HELP}"
)


class ConfigOptions(Action):
    """Reads KEY=VALUE pairs as OpenMMLab's tools do. Repeating the flag adds to them."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: str | None = None
    ) -> None:
        from mmengine import DictAction

        for pair in values:
            try:
                DictAction([], self.dest)(parser, namespace, [pair])
            except (ValueError, AssertionError):
                parser.error(f"{option_string} takes KEY=VALUE pairs with balanced brackets, not {pair!r}")
            except RecursionError:  # mmengine's parser, on a list inside braces
                parser.error(f"{option_string} takes a dict one key at a time, as a.b=1 a.c=2, not {pair!r}")


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)


def add_model(parser: ArgumentParser, more: str = "") -> None:
    """A model's file alone, or a config and weights."""
    parser.add_argument("config", metavar="MODEL", help=f"{MODEL_HELP}{more}")
    parser.add_argument("weights", nargs="?", metavar="WEIGHTS", help=f"after a config: {WEIGHTS_HELP}")


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data-root", metavar="DIR", help="the data set's folder, in place of the config's")
    add_cfg_options(parser)


def add_fitting(parser: _ActionsContainer) -> None:
    """How a config is fitted to a backbone and to data."""
    parser.add_argument("--backbone", metavar="NAME", help="such as mpvit_small, swin_tiny or pvtv2_b2")
    for flag, example in (("images", "{split}/images/{id}.jpg"), ("labels", "{split}/masks/{id}_mask.png")):
        parser.add_argument(
            f"--{flag}",
            nargs="+",
            action="extend",
            metavar="PATTERN",
            help=f"where the {flag} are in DIR, such as '{example}' (default: found)",
        )
    parser.add_argument(
        "--format",
        help="masks, instances, coco, yolo, voc, cvat, labelme, via, text, table or results "
        "(default: by content)",
    )
    parser.add_argument(
        "--splits", metavar="PATTERN", help="the lists of each split's images, such as 'fold1/{split}.txt'"
    )
    parser.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="the images' longer side for the model (default: by their objects)",
    )
    parser.add_argument(
        "--epochs", type=int, metavar="N", help="passes over the training images (default: by their number)"
    )
    parser.add_argument(
        "--augment",
        nargs="+",
        action="extend",
        choices=["none", "no-mirror", "rotate"],
        help="no augmentation, no mirror images, or turns by any angle",
    )


def add_cfg_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=ConfigOptions,
        default={},
        metavar="KEY=VALUE",
        help="changes to the config, such as model.backbone.with_cp=True",
    )


def add_device(parser: ArgumentParser) -> None:
    """--device and --precision, for `prepare_device` and `choose_precision`."""
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
    parser.add_argument(
        "--precision",
        choices=["auto", "mixed", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto trains in bf16 on a GPU that has it, and the configs segmentation and detection on such a "
        "CPU too; all else is fp32",
    )


def add_eager(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--eager", action="store_true", help="plain torch: no Triton kernels, compilation or CUDA graphs"
    )


def add_acceleration(parser: ArgumentParser) -> None:
    add_eager(parser)
    parser.add_argument(
        "--compile",
        nargs="?",
        choices=["auto", "off", "blocks", "graphs"],
        const="blocks",
        default="auto",
        help="compile the model's blocks, or replay it as CUDA graphs, without a trial "
        "(default: whichever proves itself on the GPU and repays its cost)",
    )
    parser.add_argument(
        "--backend",
        choices=["auto", "torch", "plain", "triton"],
        default="auto",
        help="the Triton kernels that prove themselves on the GPU (default), none, the definitions, or all",
    )


def add_run(parser: ArgumentParser) -> None:
    """What `train` and `test` have in common."""
    add_data(parser)
    add_device(parser)
    add_acceleration(parser)
    parser.add_argument(
        "--work-dir", metavar="DIR", help="for the results (default: work_dirs/<config name>)"
    )
    parser.add_argument(
        "--amp",
        action="store_const",
        dest="precision",
        const="mixed",
        help="mixed precision: bf16, or fp16 on a GPU without it",
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="what started the processes (default: found from the environment)",
    )
    parser.add_argument("--local-rank", "--local_rank", help=SUPPRESS)  # torch.distributed.launch adds it


def prepare_device(args: Namespace) -> "torch.device":
    """The device of --device. For a CPU this tunes the process's allocator, which only a command may do."""
    from densevit.engine.allocator import keep_freed_memory
    from densevit.engine.hardware.device import choose_device

    device = choose_device(args.device)
    if device.type == "cpu":
        keep_freed_memory()
    return device


def arguments(args: Namespace) -> dict[str, Any]:
    """What a command passes on to its function in `densevit.api`."""
    return {name: value for name, value in vars(args).items() if name not in ("run", "parser", "local_rank")}
