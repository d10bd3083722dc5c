# Logging, checkpoints and processes. The data set's config sets default_scope.
custom_imports = dict(imports=["densevit"], allow_failed_imports=False)

# Iterations and intervals count optimiser steps, however many passes each of those takes.
schedule_unit = "step"
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=4000, max_keep_ckpts=3),
)
log_processor = dict(by_epoch=False, window_size=50)

env_cfg = dict(
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
load_from = None
resume = False
