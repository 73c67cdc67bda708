#!/bin/sh
# Runs the moeedge that install.sh has put in this folder.
lib=$(dirname "$(readlink -f "$0")")/lib
[ -e "$lib/python" ] || { echo "Run install.sh first." >&2; exit 1; }
# Python looks for modules beside its script first. With -m, it would look in the current folder.
exec "$(readlink "$lib/python")" "$lib/main.py" "$@"
