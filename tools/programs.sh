#!/usr/bin/env bash
# Builds spirelet and spirelet-server into the folder OUT, for GOARCH.
set -euo pipefail
out=$(realpath -m "${1:?usage: programs.sh OUT LDFLAGS}") ldflags=$2
cd "$(dirname "$0")/.."

# Most of the daemon's memory is its own code, so spirelet is built for size. The
# standard library keeps its inlining, since the daemon's time goes into cryptography.
go build -gcflags all=-l -gcflags std= -tags grpcnotrace -ldflags "$ldflags -funcalign=16" -o "$out/spirelet" ./cmd/agent
go build -ldflags "$ldflags" -o "$out/spirelet-server" ./cmd/server
