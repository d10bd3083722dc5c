# DETR with the paper's sizes and loss. A config adds the backbone.
_base_ = "detector_inputs.py"

model = dict(
    type="densevit.DETR",
    num_classes=80,
    data_preprocessor=dict(pad_size_divisor=1),  # padding would change the predictions
    transformer=dict(
        type="densevit.DETRTransformer",
        width=256,
        heads=8,
        hidden=2048,
        encoder_layers=6,
        decoder_layers=6,
        num_queries=100,
        dropout=0.1,
    ),
    criterion=dict(
        type="densevit.HungarianLoss",
        matcher=dict(type="densevit.HungarianMatcher", class_weight=1.0, bbox_weight=5.0, giou_weight=2.0),
        class_weight=1.0,
        bbox_weight=5.0,
        giou_weight=2.0,
        no_object_weight=0.1,
    ),
)
