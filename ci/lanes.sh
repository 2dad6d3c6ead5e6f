# Sourced by scripts that make several checks, so that one failure does not hide the others.
# shellcheck shell=bash

failed=()
skipped=()

# lane COMMAND...: runs and times it. Within a function that it calls, the first error still ends it.
# A status of 77 means that it cannot run here, and has said why.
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
  case $status in
    0) ;;
    77) skipped+=("$*") ;;
    *) failed+=("$*") ;;
  esac
  echo "== $*: $((SECONDS - start)) s"
}

finish_lanes() {
  [[ ${#skipped[@]} -eq 0 ]] || printf 'Skipped: %s\n' "${skipped[@]}" >&2
  [[ ${#failed[@]} -gt 0 ]] || return 0
  printf 'Failed: %s\n' "${failed[@]}" >&2
  return 1
}
