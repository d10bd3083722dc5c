"""DETR: mathematics on plain tensors, under a thin detector for mmdet."""
