#!/usr/bin/env bash
# reflite[official] must install beside each tool that makes models, and must not push that tool to an older release.
set -euo pipefail
cd "$(dirname "$0")/.."

resolved() {
    printf '%s\n' "$@" | "${UV:-uv}" pip compile --quiet --python-version 3.12 --no-header --no-annotate -
}

for tool in litert-torch ai-edge-quantizer onnx2tf litert-cli; do
    alone=$(resolved "$tool" | grep "^$tool==")
    resolved "$alone" ".[official]" >/dev/null
    echo "$alone resolves beside reflite"
done
