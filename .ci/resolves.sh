#!/usr/bin/env bash
# reflite[official] must install beside each tool that makes models, and must not push that tool to an older release.
set -euo pipefail
cd "$(dirname "$0")/.."

version_of() {
    printf '%s\n' "$@" | "${UV:-uv}" pip compile --quiet --python-version 3.12 --no-header --no-annotate - | grep "^$1=="
}

for tool in litert-torch ai-edge-quantizer onnx2tf litert-cli; do
    alone=$(version_of "$tool")
    beside=$(version_of "$tool" ".[official]")
    echo "$alone alone, and $beside beside reflite"
    [ "$alone" = "$beside" ]
done
