#!/usr/bin/env bash
# Runs biat_tsc on a Cloud TPU pod slice, requested as a queued resource.
set -euo pipefail

usage="usage: tpu.sh COMMAND --name=NAME --zone=ZONE [OPTION...] [-- ARGUMENT...]

  run      Run python -m biat_tsc.main ARGUMENT... on every worker, resuming after preemption.
           A pod that does not exist is created, and deleted when the run ends or is interrupted.
           It is kept if the run gives up after transient errors, with status 75.
  create   Create a pod that outlasts its runs.
  stop     Make a run that has lost its launcher save and exit.
  delete   Delete the pod.

  --type=TYPE         Accelerator type, such as v5litepod-8. Needed by run and create.
  --runtime=VERSION   TPU software version. Default: the one for TYPE.
  --project=PROJECT   Default: gcloud's.
  --spot              Use capacity that is cheaper and can be preempted.
  --create-flag=FLAG  One more flag for gcloud's queued-resources create. Repeatable.
  --internal-ip       Reach the workers by their internal addresses.
  --env=NAME=VALUE    Set a variable on the workers. Repeatable.
  --retries=N         Restarts on one pod before giving up. Default: 3.
  --dry-run           Print the files, arguments and gcloud commands, and call no gcloud."

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
poll_seconds=30
transient_error_status=75 # The program's status when a network or a store has failed.

log_message() {
  echo "tpu.sh: $*" >&2
}

exit_with_error() {
  log_message "$@"
  exit 2
}

print_command() {
  printf '%q ' "$@"
  echo
}

call_gcloud() {
  local call=(gcloud compute tpus "$@" "${gcloud_flags[@]}")
  if "$dry_run"; then print_command "${call[@]}"; else "${call[@]}"; fi
}

# The pod

# Sets `state` and `initiator`. Unlike describe, list distinguishes a missing pod from an API error.
read_state() {
  local pods tries=0
  until pods=$(call_gcloud queued-resources list \
    --format='value(name.basename(),state.state,state.stateInitiator)'); do
    ((tries++ < retries)) ||
      exit_with_error "Cannot list the pods in $zone: see gcloud's message above."
    sleep "$poll_seconds"
  done
  read -r _ state initiator < <(grep "^${name}[[:space:]]" <<<"$pods") || state=MISSING
}

request_pod() {
  call_gcloud queued-resources create "$name" "${create_flags[@]}"
}

delete_pod() {
  call_gcloud queued-resources delete "$name" --force
}

# Waits for the pod, and replaces it each time it is preempted.
wait_for_pod() {
  until "$dry_run"; do
    read_state
    case $state:${initiator:-} in
      ACTIVE:*) return ;;
      MISSING:* | DELETING:* | SUSPEND*:USER) exit_with_error "$name was deleted, and is not replaced." ;;
      FAILED:*)
        call_gcloud queued-resources describe "$name" --format='yaml(state)' >&2
        exit_with_error "The request for $name failed. Delete it if it remains, and try another type or zone."
        ;;
      SUSPENDED:*)
        log_message "$name was preempted. Requesting it again."
        delete_pod
        request_pod
        failures=0
        ;;
      *)
        log_message "$name is $state."
        sleep "$poll_seconds"
        ;;
    esac
  done
}

# The code

# Only tracked files that the program needs, except those whose names suggest a secret.
shipped_paths=(
  biat_tsc 'configs/*.py' launch/{host,find_python}.sh LICENSE README.md pyproject.toml requirements.txt
  ':(exclude,glob)**/.*' ':(exclude,glob)**/.*/**' ':(exclude,glob)**/id_*'
  ':(exclude,icase)*'{.env,.key,.p12,.pem,credential*,secret*,key*.json,token*.json,account*.json}
)

build_archive() {
  local file files=(.python-version) # The one hidden file that is shipped.
  git -C "$checkout" ls-files -z -- "${shipped_paths[@]}" >"$stage/tracked" ||
    exit_with_error "Only files that git tracks are shipped, and $checkout is not a git checkout."
  while IFS= read -r -d '' file; do
    if [[ -f $checkout/$file ]] && ! git -C "$checkout" check-ignore -q --no-index "$file"; then
      files+=("$file")
    fi
  done <"$stage/tracked"
  git -C "$checkout" ls-files --others --exclude-standard -- "${shipped_paths[@]}" |
    while IFS= read -r file; do log_message "Not shipping $file: git add it if the run needs it."; done

  printf '%s\0' "$@" >"$stage/arguments"
  printf '%s\0' "${variables[@]}" >"$stage/variables"
  tar -cf "$stage/biat_tsc.tar" -C "$checkout" "${files[@]}"
  tar -rf "$stage/biat_tsc.tar" -C "$stage" arguments variables
  if "$dry_run"; then
    print_command "files:" "${files[@]}"
    print_command "variables:" "${variables[@]%%=*}"
    print_command "workers:" python -m biat_tsc.main "$@"
  fi
}

# The run

run_on_workers() {
  # Without keepalives, ssh would wait forever on a preempted worker.
  call_gcloud tpu-vm ssh "$name" "${worker_flags[@]}" --ssh-flag=-oServerAliveInterval=30 \
    --command="bash tpu_worker.sh $1"
}

run_attempt() {
  call_gcloud tpu-vm scp "$stage/biat_tsc.tar" "$checkout/launch/tpu_worker.sh" "$name:" \
    "${worker_flags[@]}" || return
  if "$started"; then run_on_workers stop || return; fi
  # A step of its own, since JAX waits only five minutes for the slowest worker to join.
  run_on_workers install || return
  started=true
  run_on_workers run &
  wait $! # Unlike a foreground command, this lets a signal's trap run at once.
}

# Deleting or losing the pod must not lose the results.
check_workdir() {
  local previous='' argument workdir=''
  for argument in "$@"; do
    [[ $previous != --workdir ]] || workdir=$argument
    [[ $argument != --workdir=* ]] || workdir=${argument#*=}
    previous=$argument
  done
  [[ $workdir == gs://* ]] ||
    exit_with_error "The run needs a directory that outlives the pod: put --workdir=gs://BUCKET/RUN after --."
}

clean_up() {
  # The terminal may be gone, and the pod is billed until it is deleted.
  set +e
  trap '' HUP PIPE
  trap : INT TERM
  rm -rf "$stage"
  if "$started"; then
    log_message "Asking the workers to save and stop."
    run_on_workers stop
  fi
  if [[ $state != MISSING ]] && ! { "$created" && delete_pod; }; then
    log_message "$name is billed for as long as it exists: tpu.sh delete --name=$name --zone=$zone"
  fi
}

run_program() {
  local status
  check_workdir "$@"
  stage=$(mktemp -d) state=MISSING created=false started=false failures=0
  trap clean_up EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 143' TERM
  build_archive "$@"
  "$dry_run" || read_state
  if [[ $state == MISSING ]]; then
    created=true state=CREATING
    request_pod || {
      created=false # Another launcher may have taken the name.
      exit 1
    }
  fi
  wait_for_pod
  while true; do
    run_attempt && status=0 || status=$?
    if ((status == 0 || status == 2)); then
      started=false
      exit "$status"
    fi
    log_message "Stopped with status $status."
    failures=$((failures + 1))
    sleep "$poll_seconds" # The pod's state lags behind a preemption.
    wait_for_pod
    ((failures <= retries)) || {
      log_message "Giving up after $retries restarts. The same command resumes from the last checkpoint."
      # gcloud reports one worker's status, and that worker may only have lost a peer.
      run_on_workers check_transient_error || (($? != transient_error_status)) || status=$transient_error_status
      ((status != transient_error_status)) || created=false # The pod may have taken hours to get.
      exit "$status"
    }
  done
}

# The command line

get_default_runtime() {
  case $type in
    v[234]-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    *) exit_with_error "No default software version for --type=$type. Give one with --runtime." ;;
  esac
}

command='' name='' zone='' type='' runtime='' retries=3 dry_run=false
gcloud_flags=(--quiet) worker_flags=(--worker=all) create_flags=() variables=(PYTHONUNBUFFERED=1)
while (($#)); do
  option=$1 value=${1#*=}
  shift
  case $option in
    run | create | stop | delete)
      [[ -z $command ]] || exit_with_error "Give one command, not both $command and $option."
      command=$option
      ;;
    --name=*) name=$value ;;
    --zone=*) zone=$value ;;
    --type=*) type=$value ;;
    --runtime=*) runtime=$value ;;
    --project=*) gcloud_flags+=("$option") ;;
    --spot) create_flags+=("$option") ;;
    --create-flag=*) create_flags+=("$value") ;;
    --internal-ip) worker_flags+=("$option") ;;
    --env=*)
      [[ $value =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || exit_with_error "Write --env as --env=NAME=VALUE."
      variables+=("$value")
      ;;
    --retries=*) retries=$value ;;
    --dry-run) dry_run=true ;;
    -h | --help) echo "$usage" && exit ;;
    --) break ;;
    *) exit_with_error "Unknown option $option. Options take =VALUE, and the program's go after --." ;;
  esac
done

[[ -n $command ]] || exit_with_error "$usage"
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] ||
  exit_with_error "Give --name=NAME, in lower-case letters, digits and -."
[[ -n $zone ]] || exit_with_error "Give --zone=ZONE."
[[ $retries =~ ^(0|[1-9][0-9]*)$ ]] || exit_with_error "--retries takes a nonnegative integer."
"$dry_run" || command -v gcloud >/dev/null ||
  exit_with_error "gcloud is missing. Install Google Cloud's CLI."
gcloud_flags+=(--zone="$zone")
if [[ $command == run || $command == create ]]; then
  [[ -n $type ]] || exit_with_error "Give --type=TYPE, such as v5litepod-8."
  runtime=${runtime:-$(get_default_runtime)}
  create_flags+=(--node-id="$name" --accelerator-type="$type" --runtime-version="$runtime")
fi

case $command in
  run) run_program "$@" ;;
  create)
    request_pod
    wait_for_pod
    ;;
  stop) run_on_workers stop ;;
  delete) delete_pod ;;
esac
