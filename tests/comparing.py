"""Compares one of our backbones with another library's, given the same weights."""

import torch
from torch import nn


def scrambled(model):
    """In float64 and eval mode, with no two tensors alike: fresh norms and biases would hide a mix-up."""
    model.double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=parameter[0].numel() ** -0.5 if parameter.ndim in (2, 4) else 0.5)
    return model


def assert_same_function(ours: nn.Module, peer: nn.Module, size, run_peer=None, run_ours=None):
    """Outputs, the input's gradient and every parameter's gradient agree to float64's precision."""
    images = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    expected, actual = tuple((run_peer or peer)(images)), tuple((run_ours or ours)(images))
    torch.testing.assert_close(actual, expected)
    directions = [torch.randn(output.shape, dtype=output.dtype) for output in expected]

    def gradients(model, outputs):
        names, parameters = zip(*model.named_parameters(), strict=True)
        first, *rest = torch.autograd.grad(outputs, (images, *parameters), directions, allow_unused=True)
        return first, {name: grad for name, grad in zip(names, rest, strict=True) if grad is not None}

    (our_input, our_grads), (peer_input, peer_grads) = gradients(ours, actual), gradients(peer, expected)
    torch.testing.assert_close(our_input, peer_input)
    converted = ours.convert_weights(peer_grads)  # converters only move values, so they suit gradients too
    torch.testing.assert_close(our_grads, {name: converted[name] for name in our_grads})
