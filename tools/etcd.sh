#!/usr/bin/env bash
# Builds the etcd that tools/etcd pins, unless it is cached, and prints the folder that holds it.
set -euo pipefail
cd "$(dirname "$0")/etcd"

module=go.etcd.io/etcd/server/v3
version=$(go list -m -f '{{.Version}}' $module)
out=${XDG_CACHE_HOME:-$HOME/.cache}/spirelet/etcd-${version#v}-$(go env GOHOSTARCH)

mkdir -p "$(dirname "$out")"
exec 9>"$out.lock"
flock 9

if [ ! -d "$out" ]; then
	echo "building etcd $version (once; about 2 minutes on two cores)" >&2
	CGO_ENABLED=0 go build -buildvcs=false -trimpath -gcflags all=-dwarf=false -ldflags '-s -w' -o "$out.partial/etcd" $module >&2
	mv "$out.partial" "$out"
fi
echo "$out"
