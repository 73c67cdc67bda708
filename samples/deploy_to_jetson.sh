#!/bin/sh
# Builds on this workstation, copies the bundle to a Jetson, and runs it there.
# The Jetson needs moeedge in ~/moeedge/.venv, as docs/jetson.md sets it up.
# Usage: samples/deploy_to_jetson.sh MODEL USER@HOST [TARGET]
set -eu
model=$1 jetson=$2 target=${3:-orin-nano}
bundle=$(mktemp -d)
trap 'rm -rf "$bundle"' EXIT

moeedge plan "$model" --target "$target"
moeedge build "$model" --target "$target" -o "$bundle"
rsync --archive --partial -- "$bundle/" "$jetson:moeedge-bundle/"
ssh -n -- "$jetson" 'moeedge/.venv/bin/moeedge run moeedge-bundle -p "Why is the sky blue?"'
