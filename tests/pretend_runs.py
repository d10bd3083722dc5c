"""What runs on the pretend GPU. See test_pretend_gpu.py."""

import json
from pathlib import Path
from unittest import mock

import torch

import densevit
from densevit.engine.acceleration import child, prover
from densevit.ops import backend
from densevit.ops.upload import upload


def whole_life(work, *configs):
    """Trains, validates, resumes, tests and predicts. A trial's process would not have this GPU."""
    from pretend_cuda import pretend_cuda

    def in_this_process(work, baseline, candidates):
        print(f"TRIED {candidates}")
        return [child._try(work.copy(), baseline, candidate) for candidate in candidates]

    with pretend_cuda(), mock.patch.object(prover, "run_trials", in_this_process):
        for config in map(Path, configs):
            folder = Path(work, config.parent.name)
            print(f"MODEL {folder.name}")
            length = "train_cfg.max_iters" if "upernet" in folder.name else "train_cfg.max_epochs"
            few = {"train_dataloader.dataset.indices": 4}  # an epoch is one step, of both shapes of image
            densevit.train(config, work_dir=folder, cfg_options={length: 1, **few})
            print("WARM")
            trained = densevit.train(config, work_dir=folder, cfg_options={length: 2, **few}, resume=True)
            scores = densevit.test(trained, work_dir=folder)
            image = next(path for path in sorted(config.parent.rglob("*")) if path.suffix in (".png", ".jpg"))
            predictor = densevit.Predictor(trained)
            results = [
                each(image).labels.tolist() for each in (predictor, densevit.Predictor(trained, device="cpu"))
            ]
            assert predictor.device.type == "cuda"
            outcome = dict(validation=trained.scores, test=scores, predictions=results)
            (folder / "outcome.json").write_text(json.dumps(outcome))


def build_kernels_through_inductor():
    """Compiles a call of each operation, and builds the kernels from the source that Inductor writes."""
    from roofline import pretend_h100
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache

    from densevit.benchmark.speed.kernel_calls import KERNELS

    with pretend_h100(), backend.using("triton"):
        unbuilt = AsyncCompile.triton

        def build(self, name, source, *args, **kwargs):
            kernel = getattr(PyCodeCache.load(source), name)
            assert all(kernel._precompile_config(config).kernel for config in kernel.configs)
            print(f"BUILT {operation} {name}")
            return unbuilt(self, name, source, *args, **kwargs)

        driver = mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu")
        # A tensor that is made from numbers while tracing would want a real card.
        uploads = mock.patch("densevit.ops.roi_align.upload", torch.compiler.disable(upload))
        with mock.patch.object(AsyncCompile, "triton", build), driver, uploads:
            for operation in KERNELS:
                function, inputs = KERNELS[operation](True, torch.device("cuda"))
                with torch.autocast("cuda", torch.bfloat16):
                    output = torch.utils._pytree.tree_leaves(torch.compile(function)(*inputs))[0]
                if output.requires_grad:
                    output.float().sum().backward()
