#!/bin/sh
# Runs a compiler command, and fails if ptxas reports a register spill or a C75xx note.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"are spilled"* | *"(C75"*) exit 1 ;;
esac
exit $status
