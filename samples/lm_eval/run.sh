#!/bin/sh
# Runs lm-evaluation-harness on two small model-written tasks, against a running `moeedge serve`.
#
#   pip install 'lm_eval[api]'
#   samples/lm_eval/run.sh granite-cpu http://127.0.0.1:8000 [more options of lm_eval]
#
# The server tokenises. For a local tokenizer, install transformers and set TOKENIZER to its folder or name.
set -eu
[ $# -ge 2 ] || { echo "Usage: $0 MODEL_NAME SERVER_URL [options of lm_eval]" >&2; exit 2; }
arguments="model=$1,base_url=$2/v1/completions"
shift 2
if [ -n "${TOKENIZER:-}" ]; then
    arguments="$arguments,tokenizer_backend=huggingface,tokenizer=$TOKENIZER"
else
    arguments="$arguments,tokenizer_backend=remote"
fi
cd "$(dirname "$0")" # The tasks name their data relative to this folder, so give other paths in full.
exec lm_eval --model local-completions --model_args "$arguments" \
    --include_path . --tasks facts,capitals --batch_size 8 "$@"
