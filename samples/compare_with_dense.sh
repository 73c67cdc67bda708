#!/bin/sh
# Does an MoE beat dense models on this machine, in speed and in bits per byte on your own text?
# Usage: samples/compare_with_dense.sh BUNDLE TEXT [OPTIONS FOR bench]
set -eu
bundle=$1 text=$2
shift 2

# About as many parameters as Granite uses for a token, and about as many as it has in all.
small=${SMALL:-HuggingFaceTB/SmolLM2-360M-Instruct}
large=${LARGE:-HuggingFaceTB/SmolLM2-1.7B-Instruct}

moeedge bench "$bundle" --text "$text" --baseline "$small" --baseline "$large" -o comparison.svg "$@"
