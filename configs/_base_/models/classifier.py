# A classifier of 1000 classes with DeiT's regularisation. A config adds the backbone.
model = dict(
    type="densevit.Classifier",
    num_classes=1000,
    label_smoothing=0.1,
    data_preprocessor=dict(
        type="densevit.ClassPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        erasing=0.25,
        mixup=0.8,
        cutmix=1.0,
    ),
)
