#!/usr/bin/env bash
# Usage: tools/dist_train.sh CONFIG GPUS [train's flags]
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
exec "$(dirname "$0")/dist_run.sh" train "${2:?Usage: $0 CONFIG GPUS [flags]}" "$1" "${@:3}"
