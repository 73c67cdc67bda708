#!/bin/sh
# From a Hugging Face model to a chat on this machine.
# Usage: samples/quantise_and_chat.sh [MODEL [OPTIONS FOR quantize]]
set -eu
model=${1:-ibm-granite/granite-3.1-1b-a400m-instruct}
name=$(basename "$model")
[ $# -eq 0 ] || shift

moeedge plan "$model" --target cpu
moeedge quantize "$model" -o "$name-int4" "$@"
moeedge build "$name-int4" --target cpu -o "$name-cpu"
moeedge run "$name-cpu" --max-tokens 256
