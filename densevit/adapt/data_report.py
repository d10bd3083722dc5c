"""What `densevit check` prints and writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.adapt.accounting import describe_split, describe_unused, unused_files
from densevit.adapt.checks import survey_config
from densevit.adapt.sample_sheet import draw_samples
from densevit.configure.overrides import split_datasets
from densevit.console import printable, table
from densevit.data.cache import reading_once
from densevit.data.discovery.inventory import by_kind
from densevit.data.findings import describe
from densevit.errors import UserError
from densevit.files import write_json, writing_to
from densevit.tasks.base import Split

_MOST_PRINTED = 10


@dataclass(frozen=True)
class DataSummary:
    """`splits` has each split's number of "images", and its "counts" of objects or pixels by class name."""

    classes: tuple[str, ...]
    splits: dict[str, dict[str, Any]]
    notes: list[str]
    samples: Path


@reading_once()
def report_data(config: Config, folder: Path, is_told: bool = False) -> DataSummary:
    """Raises `UserError` at the end if the data has faults. `is_told`: `init` has just counted the files."""
    names = ["train", "val"]
    if split_datasets(config, "test") != split_datasets(config, "val"):
        names.append("test")
    splits, findings = survey_config(config, names)
    if not splits:
        findings.raise_faults()
        raise UserError(
            "check reads densevit's own data sets, and this config uses none. "
            "`densevit init CONFIG --data-root DIR --out FILE` writes one that does."
        )
    print(_class_table(splits))
    classes, totals = splits[0].dataset.classes, {}
    for name in dict.fromkeys(split.name for split in splits):  # a split may join several data sets
        surveys = [split.survey for split in splits if split.name == name]
        if not is_told:
            print(describe_split(name, surveys))
        totals[name] = dict(
            images=sum(len(survey.samples) for survey in surveys),
            counts={kind: sum(s.amounts[label] for s in surveys) for label, kind in enumerate(classes)},
            ignored_pixels=sum(survey.ignored for survey in surveys),
            images_without_objects=sum(survey.empty for survey in surveys),
            images_without_labels=sum(survey.unlabelled for survey in surveys),
        )
    if (unused := unused_files(splits)) and not is_told:
        print(printable(describe_unused(unused)))
    summary = dict(
        classes=classes,
        unit=splits[0].dataset.unit,
        splits=totals,
        unused_files={kind: len(paths) for kind, paths in by_kind(unused).items()},
        notes={problem: len(items) for problem, items in findings.notes.items()},
        faults={problem: len(items) for problem, items in findings.faults.items()},
    )
    kinds = (("note", findings.notes), ("fault", findings.faults))
    for kind, problems in kinds:
        for paragraph in describe(problems, _MOST_PRINTED):
            print(f"{kind}: {paragraph}")
    everything = [
        f"{kind}: {paragraph}\n" for kind, problems in kinds for paragraph in describe(problems, None)
    ]
    everything += [
        f"{text}\n" for text in describe({"Files that are not used.": unused} if unused else {}, None)
    ]
    listed, sheet = folder / "problems.txt", folder / "samples.png"
    picture = None if findings.faults else draw_samples(config, splits[0])
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        listed.write_text("".join(everything), encoding="utf-8")
        write_json(folder / "summary.json", summary)
        if picture:
            picture.save(sheet, compress_level=1)  # photos shrink little further, for much more time
    if findings.faults:
        raise UserError(f"The faults above would stop training. {listed} lists every file and id.")
    print(
        f"No faults. {sheet} shows samples as the model sees them."
        + (f" {listed} lists every note." if everything else "")
    )
    return DataSummary(tuple(classes), totals, describe(findings.notes), sheet)


def _class_table(splits: list[Split]) -> str:
    columns = [["class", *splits[0].dataset.classes]]
    for split in splits:
        for unit, counts in {split.dataset.unit: split.survey.amounts, "images": split.survey.images}.items():
            columns.append([f"{split.name} {unit}", *(f"{counts[n]:,}" for n in range(len(columns[0]) - 1))])
    return table(list(zip(*columns, strict=True)), numeric=True)
