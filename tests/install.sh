#!/usr/bin/env bash
# Install outside the checkout, from a wheel and from a git URL, and run a search with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
for source in dist/*.whl "git+file://$root"; do
    env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$source"
    env/bin/cuelab search HuggingFaceTB/SmolLM2-135M --task word-problems \
        --problems 2 --rollouts 2 --nominees 2 --no-known --max-tokens 16 --json |
        env/bin/python -c 'import json, sys; assert json.load(sys.stdin)["generated_tokens"] > 0'
    env/bin/pip uninstall --quiet --yes cuelab
    rm -r runs
    echo "cuelab search runs when installed from $source"
done
