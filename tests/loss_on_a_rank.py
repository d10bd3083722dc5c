"""One of two processes that compute the Hungarian loss. See models/detr/test_loss.py."""

import torch
from torch import distributed

import densevit


def run_rank(rank, folder):
    cases = torch.load(folder / "cases.pt", weights_only=False)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save([densevit.HungarianLoss()(*case[rank]) for case in cases], folder / f"{rank}.pt")
    distributed.destroy_process_group()
