"""The CUDA branches, on a pretend GPU. It cannot launch a Triton kernel, so every kernel fails its trial."""

import json
import re

import pretend_runs
import pytest
from pretend_gpu import run_pretending

from densevit.benchmark.speed.kernel_calls import KERNELS

MODELS = ("upernet", "mask_rcnn", "detr")


@pytest.fixture(scope="module")
def lives(shared, upernet, mask_rcnn, detr, tmp_path_factory):
    """What each model's commands printed, and what they returned."""
    work = tmp_path_factory.mktemp("pretend")
    printed = run_pretending(shared, pretend_runs.whole_life, work, upernet, mask_rcnn, detr)
    outcomes = [work / config.parent.name / "outcome.json" for config in (upernet, mask_rcnn, detr)]
    pairs = zip(printed.split("MODEL ")[1:], (json.loads(path.read_text()) for path in outcomes), strict=True)
    return dict(zip(MODELS, pairs, strict=True))


@pytest.mark.parametrize("model", MODELS)
def test_a_model_trains_resumes_tests_and_predicts(lives, model):
    printed, outcome = lives[model]
    assert printed.count("Training on cuda:0 in bf16") == 2 and "Resumed from" in printed
    assert outcome["validation"] and outcome["validation"].items() <= outcome["test"].items()
    on_gpu, on_cpu = outcome["predictions"]
    assert on_gpu == on_cpu


@pytest.mark.parametrize("model", MODELS)
def test_verdicts_are_kept_and_one_line_says_what_runs(lives, model):
    cold, warm = lives[model][0].split("WARM")
    assert cold.count("Training runs with eager torch") == warm.count("Training runs with eager torch") == 1
    assert "TRIED" not in warm and ("TRIED" in cold) == (model != "detr")


def test_a_gpu_takes_the_whole_batch_only_where_the_recipe_normalises_over_it(lives):
    assert "4 images a step, as in the recipe." in lives["upernet"][0]
    assert "(2 at a time x 2 accumulated passes)" in lives["mask_rcnn"][0]


def test_every_kernel_builds_as_inductor_calls_it(shared):
    printed = run_pretending(shared, pretend_runs.build_kernels_through_inductor)
    assert set(re.findall(r"BUILT (\S+)", printed)) == set(KERNELS)
