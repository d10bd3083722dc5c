#!/usr/bin/env bash
# Usage: tools/dist_test.sh CONFIG WEIGHTS GPUS [test's flags]
exec "$(dirname "$0")/dist_run.sh" test "${3:?Usage: $0 CONFIG WEIGHTS GPUS [flags]}" "$1" "$2" "${@:4}"
