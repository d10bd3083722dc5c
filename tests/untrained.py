"""Random weights for a config, saved as a checkpoint."""

import torch

from densevit.models.build import build_model


def save_untrained(config, path, **dataset_meta):
    """Noise is added, or heads that start at zero would predict one class everywhere."""
    torch.manual_seed(0)
    model = build_model(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch.save(dict(state_dict=model.state_dict(), meta=dict(dataset_meta=dataset_meta)), path)
    return path
