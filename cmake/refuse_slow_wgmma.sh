#!/usr/bin/env bash
# Runs nvcc, and fails if ptxas had to serialise or fence wgmma, which it reports as a mere remark (C75xx).
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || echo "$output" >&2
[[ $status == 0 && $output != *"(C75"* ]]
