"""RF-DETR (Robinson et al., arXiv 2511.09554), which builds on LW-DETR (Chen et al., arXiv 2406.03459)."""
