#!/usr/bin/env bash
# The part of tpu.sh that runs on each TPU worker, beside the archive that tpu.sh sent.
set -euo pipefail

home=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
base=$home/biat_tsc-worker
code=$base/code
job=$base/job
lock=$base/running.lock # Held for as long as the program runs.
mkdir -p "$base"

is_running() {
  ! flock --shared --nonblock "$lock" true
}

# The arguments and variables come in NUL-separated files, which no shell has to parse.
load_command() {
  local variables variable
  mapfile -d '' arguments <"$code/arguments"
  mapfile -d '' variables <"$code/variables"
  export BIAT_TSC_DISTRIBUTED=1 BIAT_TSC_VENVS=$base
  for variable in "${variables[@]}"; do
    export "${variable?}"
  done
}

# The Python of the Ubuntu 22.04 images is too old.
install_python() {
  local uv=$base/uv/bin/uv version
  version=$(<"$code/.python-version")
  [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$base/uv" uv || exit 1
  "$uv" python install --quiet "$version" || exit 1
  BIAT_TSC_PYTHON=$("$uv" python find --no-project --managed-python "$version")
  export BIAT_TSC_PYTHON
}

install() {
  if is_running; then
    echo "Another run is using this pod. Wait for it, or end it with: tpu.sh stop" >&2
    exit 2
  fi
  rm -rf "$code" "$job"
  mkdir "$code"
  tar -xf "$home/biat_tsc.tar" -C "$code"
  load_command
  [[ -n ${BIAT_TSC_PYTHON:-} ]] || install_python
  bash "$code/launch/host.sh" --install-only tpu
}

supervise() {
  local status=0
  load_command
  cd "$code"
  bash launch/host.sh tpu "${arguments[@]}" 9>&- &
  echo $! >"$job/pid"
  wait $! || status=$?
  echo "$status" >"$job/status"
}

# gcloud repeats a command whose connection drops, so the program runs detached and starts once
# for each install. Every call shows its log and ends with its status.
run() {
  if mkdir "$job" 2>/dev/null; then
    {
      flock 9
      setsid bash "${BASH_SOURCE[0]}" supervise </dev/null &
    } 9>"$lock" &>"$job/log"
  fi
  flock --shared "$lock" true &
  tail --follow --lines=+1 --sleep-interval=0.1 --pid=$! "$job/log"
  exit "$(cat "$job/status" || echo 1)"
}

# Fails only if the program exited on this worker with a transient error.
check_transient_error() {
  [[ $(cat "$job/status" 2>/dev/null) != 75 ]] || exit 75
}

stop() {
  is_running || return 0
  kill -TERM "$(<"$job/pid")" || true
  flock --shared --timeout 300 "$lock" true || kill -KILL "$(<"$job/pid")"
}

case ${1:-} in
  install | supervise | run | check_transient_error | stop)
    "$1"
    exit # Reads no further: a later launch may have replaced this file.
    ;;
  *) echo "usage: tpu_worker.sh install|run|check_transient_error|stop" >&2 && exit 2 ;;
esac
