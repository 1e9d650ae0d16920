#!/usr/bin/env bash
# Runs biat_tsc on this host, after installing its dependencies. It does no provisioning.
set -euo pipefail

usage="usage: host.sh [--install-only] tpu|cuda|cuda12 [ARGUMENT...]
Each ARGUMENT goes to python -m biat_tsc.main. docs/pods.md lists the environment variables."

exit_with_error() {
  echo "$*" >&2
  exit 2
}

create_venv() {
  local python
  python=$(bash "$checkout/launch/find_python.sh" ${BIAT_TSC_PYTHON:+"$BIAT_TSC_PYTHON"}) || exit
  "$python" -m venv --clear "$venv" || exit 1
  # In one resolution, so that the pinned jax decides the version of libtpu or the CUDA plugin.
  "$venv/bin/python" -m pip install --quiet \
    --requirement "$checkout/requirements.txt" --editable "${checkout}[$extra]" || exit 1
  touch "$venv/installed"
}

install_only=false
if [[ ${1:-} == --install-only ]]; then
  install_only=true
  shift
fi
[[ ${1:-} =~ ^(tpu|cuda|cuda12)$ ]] || exit_with_error "$usage"
extra=$1
shift

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Named by a hash of its inputs, so that new pins never change the packages under a live run.
digest=$(cat "$checkout"/{requirements.txt,pyproject.toml,.python-version} - <<<"$checkout" | sha256sum)
venv=${BIAT_TSC_VENVS:-$checkout/build}/venv-$extra-${digest:0:12}

if [[ ! -e $venv/installed ]]; then
  mkdir -p "$(dirname "$venv")"
  {
    flock 9 # Processes that share the directory install only once.
    [[ -e $venv/installed ]] || create_venv >&2
  } 9>"$venv.lock"
fi

# If the platform is named, a failure to start it is an error. Otherwise JAX falls back to the CPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-${extra%12},cpu}
"$install_only" || exec "$venv/bin/python" -m biat_tsc.main "$@"
