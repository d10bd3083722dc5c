"""Fast paths prove themselves. The trials do not depend on the device, so these run on a CPU."""

from copy import deepcopy
from dataclasses import replace
from math import inf

import pytest
import torch
import toy_kernels
from tiny_runs import first_batches
from torch._dynamo.backends.debugging import aot_eager

from densevit.configure.loading import load_config
from densevit.doctor.probes import PROBES
from densevit.engine.acceleration import compiled_trial, isolation, prediction, prover, sizing
from densevit.engine.acceleration.compiled_trial import try_compiled
from densevit.engine.acceleration.prover import Prover
from densevit.engine.acceleration.verdicts import OUT_OF_MEMORY, Verdict, describe_kept, folder, worst
from densevit.engine.acceleration.workload import FastPath, Workload, training_loss
from densevit.engine.batches.batch_plan import BatchPlan
from densevit.layers.mlp import MLP
from densevit.layers.residual import TransformerBlock
from densevit.models.build import build_model

BLOCKS = FastPath(compilation="blocks")


@pytest.fixture(autouse=True)
def no_verdicts_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("DENSEVIT_CACHE", str(tmp_path))
    torch.compiler.reset()


def toy(*names, settings=""):
    batch = torch.randn(8, 4)
    return Workload(toy_kernels.Toy(*names), toy_kernels.loss, lambda: [batch], "fp32", True, False, settings)


def test_only_a_kernel_that_agrees_and_wins_is_used(monkeypatch):
    work = toy("crashing", "right", "slow", "wrong", "wrong_gradient")
    before, state = deepcopy(work.model.state_dict()), torch.get_rng_state()
    first = Prover(work)
    assert first.choose("off", 1, FastPath()) == FastPath(("right",))
    assert first.rejected["crashing"] == "crashed with status -6"
    assert first.rejected["slow"].startswith("is slower")
    assert first.rejected["wrong"].startswith("differs from its definition by 0.01")
    assert first.rejected["wrong_gradient"].startswith("differs from its definition by 0.5")
    torch.testing.assert_close(work.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and work.model.norm.weight.grad is None

    # Warm, nothing is loaded or run.
    monkeypatch.setattr(prover, "run_trials", None)
    again = Prover(replace(work, load=None))
    path = again.choose("off", 1, FastPath())
    assert path == FastPath(("right",)) and again.describe(path) == first.describe(path)
    assert again.describe(path).startswith("Training runs with Triton kernels for right. Not used: crashing")

    printed = PROBES["fast paths"]()
    assert "right: agrees, and is" in printed and "crashing: crashed" in printed


def test_a_kernel_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(isolation, "KERNEL_LIMIT", 1)
    assert list(isolation.run_trials(toy("hanging"), FastPath(), ["hanging"])) == [
        Verdict("did not finish in 1 s")
    ]


def test_a_model_that_cannot_be_sent_runs_eagerly_and_is_tried_again():
    work = toy("right")
    work.model.register_forward_hook(lambda *_: None)
    proving = Prover(work)
    assert proving.choose("off", 1, FastPath()) == FastPath()
    assert "cannot be sent" in proving.rejected["right"] and not list(describe_kept())


@pytest.fixture
def scripted(monkeypatch):
    """Trials end as this dict says, and otherwise well: compiling takes 100 s, and saves 0.1 s a pass."""

    class Script(dict):
        tried = ()

    def run_trials(work, baseline, candidates):
        script.tried += tuple(map(str, candidates))
        return [script.get(str(each), Verdict(None, 0.1, 0.2, 100)) for each in candidates]

    script = Script()
    monkeypatch.setattr(prover, "run_trials", run_trials)
    monkeypatch.setattr(Prover, "_measure", lambda *_: Verdict(None, 0.2, 0.2, operations=["right"]))
    return script


def test_compilation_waits_for_a_run_that_repays_it(scripted):
    def chosen(passes):
        return Prover(toy("right")).choose("auto", passes, FastPath()).compilation

    assert chosen(2000) == "off" and scripted.tried == ("right",)
    assert [chosen(passes) for passes in (10**4, 2000, 900)] == ["blocks", "blocks", "off"]
    assert scripted.tried == ("right", "compiled blocks with right")


def test_a_kernel_that_breaks_the_compiler_does_not_cost_compilation(scripted):
    scripted["compiled blocks with right"] = Verdict("crashed")
    assert Prover(toy("right")).choose("auto", inf, FastPath()) == BLOCKS


def test_verdicts_are_for_one_card_and_one_shape_and_outlive_damage(scripted, monkeypatch):
    def trials(work):
        Prover(work).choose("off", 1, FastPath())
        return len(scripted.tried)

    assert [trials(toy("right", settings=text)) for text in "aab"] == [1, 1, 2]
    for path in folder().glob("*.json"):
        path.write_text(path.read_text()[:40])
    assert trials(toy("right", settings="a")) == 3
    card = prover.card_of(torch.device("cpu"))
    monkeypatch.setattr(prover, "card_of", lambda device: card | {"torch": "9.0"})
    assert trials(toy("right", settings="a")) == 4


def test_all_processes_take_the_worst_verdict():
    roomy, small = (
        Verdict(None, 1, 3, memory=5, operations=["a"]),
        Verdict(None, 2, 3, memory=4, operations=["b"]),
    )
    assert worst([roomy, small]) == Verdict(None, 2, 3, memory=5, operations=["a", "b"])
    assert worst([roomy, OUT_OF_MEMORY]) == OUT_OF_MEMORY


def test_a_kernel_that_another_process_rejects_is_not_used(scripted, monkeypatch):
    def gather(own):
        return [own, [Verdict("crashed") if each.baseline_seconds > each.seconds else each for each in own]]

    monkeypatch.setattr(prover, "get_world_size", lambda: 2)
    monkeypatch.setattr(prover, "all_gather_object", gather)
    assert Prover(toy("right"), together=True).choose("off", 1, FastPath()) == FastPath()


@pytest.mark.parametrize(
    ("room", "steps", "compiled_each", "expected"),
    [
        (170, 10, 60, (16, "off", False)),
        (150, 10, 60, (16, "off", True)),
        (100, 10, 60, (8, "off", False)),
        (10, 10, 60, (2, "off", True)),
        (110, 10**6, 60, (16, "blocks", False)),  # only compiled code takes the whole batch
        (110, 10**6, 90, (8, "blocks", False)),  # which turned out to need more
    ],
)
def test_a_pass_is_sized_for_the_path_that_runs(monkeypatch, room, steps, compiled_each, expected):
    """An image takes 1000 bytes eagerly, and 750 with recomputation."""

    def measured(self, path):
        return Verdict(
            None, 0.2, 0.2, memory=int(self.work.settings) * (750 if path.short_of_memory else 1000)
        )

    def run_trials(work, baseline, candidates):
        return [Verdict(None, 0.1, 0.2, 100, int(work.settings) * 10 * compiled_each)]

    monkeypatch.setattr(Prover, "_measure", measured)
    monkeypatch.setattr(prover, "run_trials", run_trials)
    monkeypatch.setattr(sizing, "_room", lambda model: 100 * room)
    base = BatchPlan(2, 8, 1)
    plan, path, _ = sizing.plan_passes(
        base, base.enlargements(), lambda plan: toy(settings=str(plan.size)), steps, "auto"
    )
    assert (plan.size, path.compilation, path.short_of_memory) == expected and plan.total == 16


def test_a_predictor_compiles_once_its_images_would_have_repaid_it(scripted, monkeypatch):
    monkeypatch.setattr(prediction, "has_trials", lambda *_: True)
    monkeypatch.setattr(FastPath, "compile", lambda path, work: path.compilation != "off")
    accelerator = prediction.Accelerator(toy_kernels.Toy(), "fp32", "auto", varying_sizes=True)
    batch, stances = dict(inputs=[torch.zeros(3, 4, 4)]), []
    while accelerator.path.compilation == "off":
        with accelerator.running(batch):
            assert accelerator.path.kernels == ("right",)
    assert accelerator.count == 8192  # the first doubling past 400 s / (0.4 x 0.2 s)
    for side in (4, 5):  # it was proved for the one size that had come
        with accelerator.running(dict(inputs=[torch.zeros(3, 4, side)])):
            stances.append(torch._dynamo.eval_frame._stance.stance)
    assert stances == ["default", "force_eager"]


def blocks(compiler):
    model = torch.nn.Sequential(
        *(TransformerBlock(8, torch.nn.Linear(8, 8), MLP(8, 16, dropout=0.2), rate) for rate in (0.1, 0.3))
    )
    batches = list(torch.randn(2, 16, 8))
    return Workload(
        model, lambda model, x: model(x).square().sum(), batches.copy, "fp32", True, False, compiler=compiler
    )


def spoiling(spoil):
    def compiler(graph, inputs):
        run = aot_eager(graph, inputs)
        return lambda *arguments: [spoil(x) for x in run(*arguments)]

    return compiler


@pytest.mark.parametrize(
    ("spoil", "failure"),
    [
        (lambda x: x, None),
        (lambda x: x + 0.05, "in 0.forward"),
        (lambda x: x.detach() + 1.1 * (x - x.detach()), ".grad"),
        (lambda x: x * torch.nan, "by nan"),
    ],
    ids=["right", "outputs", "gradients", "nan"],
)
def test_compiled_code_must_agree(spoil, failure, monkeypatch):
    monkeypatch.setattr(compiled_trial, "LEAST_GAIN", 0)
    found = try_compiled(blocks(spoiling(spoil)), FastPath(), BLOCKS).failure
    assert found is None if failure is None else failure in found


def test_compiled_code_must_win(monkeypatch):
    monkeypatch.setattr(compiled_trial, "LEAST_GAIN", inf)
    assert try_compiled(blocks("eager"), FastPath(), BLOCKS).failure.startswith("is no faster")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"), [("upernet", "bf16"), ("detr", "bf16"), ("mask_rcnn", "fp32")]
)
def test_inductors_code_for_whole_models_is_accepted(request, name, precision, monkeypatch):
    monkeypatch.setattr(compiled_trial, "LEAST_GAIN", 0)
    config = load_config(request.getfixturevalue(name))
    model = build_model(config)
    model.init_weights()
    work = Workload(model, training_loss, lambda: first_batches(config, 1), precision, True, False)
    assert try_compiled(work, FastPath(), BLOCKS).failure is None
