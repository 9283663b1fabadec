#!/bin/sh
# Usage: tools/fuzz.sh [DURATION [PATTERN [JOBS]]]
# Runs each fuzz target whose name matches PATTERN, JOBS at a time, with one
# worker each. Go saves a failing input under testdata/fuzz, where it becomes a test.
set -eu
cd "$(dirname "$0")/.."
duration=${1:-5m} pattern=${2:-.} jobs=${3:-1}

targets=$(grep -rEo --include='*_test.go' '^func Fuzz\w+' cmd internal pkg test |
	sed -E 's|^(.*)/[^/]*:func |./\1 |' | awk -v pattern="$pattern" '$2 ~ pattern' | sort)
if [ -z "$targets" ]; then
	echo "no fuzz target matches $pattern" >&2
	exit 1
fi

mkdir -p build/fuzz
# Go would spend up to a minute on making each new input shorter.
# It sometimes reports the end of the time as a failure, with a bare "context deadline exceeded" and no input.
# shellcheck disable=SC2016 # the inner shell expands these
echo "$targets" | xargs -L 1 -P "$jobs" sh -c '
	log=build/fuzz/$(basename "$1").$2.log
	if go test "$1" -run "^$" -fuzz "^$2\$" -fuzztime "$0" -fuzzminimizetime 20x -parallel 1 >"$log" 2>&1 ||
		{ grep -qx "    context deadline exceeded" "$log" && ! grep -q "Failing input" "$log"; }; then
		echo "ok   $1 $2: $(grep execs: "$log" | tail -n 1)"
	else
		echo "FAIL $1 $2: see $log"
		tail -n 40 "$log"
		exit 1
	fi' "$duration"
