"""Image classification on any backbone."""
