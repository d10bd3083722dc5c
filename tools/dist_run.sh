#!/usr/bin/env bash
# Usage: tools/dist_run.sh COMMAND GPUS [arguments]. Runs a densevit command under torchrun.
exec python -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" --nproc-per-node="$2" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    -m densevit "$1" "${@:3}"
