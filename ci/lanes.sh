# Sourced by scripts that make several checks, so that one failure does not hide the others.
# shellcheck shell=bash

failed=()

# lane COMMAND...: runs and times it. Within a function that it calls, the first error still ends it.
lane() {
  local start=$SECONDS status
  echo "== $*"
  set +e
  (
    set -e
    "$@"
  )
  status=$?
  set -e
  [[ $status -eq 0 ]] || failed+=("$*")
  echo "== $*: $((SECONDS - start)) s"
}

finish_lanes() {
  [[ ${#failed[@]} -gt 0 ]] || return 0
  printf 'Failed: %s\n' "${failed[@]}" >&2
  return 1
}
