#!/usr/bin/env bash
# usage: find_python.sh [INTERPRETER...]
# Prints the first interpreter for which every dependency has a wheel: from 3.12 up to the version
# in .python-version. With no arguments it searches PATH, and prefers that version.
set -euo pipefail

min_version=3.12
max_version=$(<"$(dirname "${BASH_SOURCE[0]}")/../.python-version")
(($#)) || set -- "python$max_version" python3 python3.13 python3.12

for interpreter in "$@"; do
  if "$interpreter" -c "import sys; sys.exit(not (${min_version/./,}) <= sys.version_info[:2] <= (${max_version/./,}))" 2>/dev/null; then
    echo "$interpreter"
    exit
  fi
done
echo "Found no Python $min_version to $max_version (tried $*). Install it with: uv python install $max_version" >&2
exit 2
