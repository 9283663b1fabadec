#!/usr/bin/env bash
# Builds the last release from Git, unless it is cached, for the tests of an
# upgrade. It prints the folder that holds its debs and, under usr/, their files.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=44124d10d7a15cdba1fff1599450874eb23cf985
version=v0.0.0-256-g44124d1
out=${XDG_CACHE_HOME:-$HOME/.cache}/spirelet/release-$version

mkdir -p "$(dirname "$out")"
exec 9>"$out.lock"
flock 9

if [ ! -d "$out" ]; then
	if ! git cat-file -e "$commit" 2>/dev/null; then
		echo "this checkout lacks the last release, commit $commit" >&2
		echo "hint: run git fetch --unshallow" >&2
		exit 1
	fi
	echo "building spirelet $version and its SPIRE (once)" >&2
	rm -rf "$out.partial"
	mkdir -p "$out.partial/source"
	git archive "$commit" | tar -x -C "$out.partial/source"
	MAKEFLAGS='' make -C "$out.partial/source" debs VERSION=$version >&2
	for package in spirelet spirelet-server; do
		mv "$out.partial/source/build/packages/$package"_*.deb "$out.partial/$package.deb"
		dpkg-deb --extract "$out.partial/$package.deb" "$out.partial"
	done
	rm -rf "$out.partial/source"
	mv "$out.partial" "$out"
fi
echo "$out"
