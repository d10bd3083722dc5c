# RGB with ImageNet's statistics, padded to the coarsest stride of the backbone.
model = dict(
    data_preprocessor=dict(
        type="densevit.DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        non_blocking=True,
    ),
)
