# Runs stages so that downloading, compiling and testing overlap. Sourced by scripts/test.
#
# A stage NAME is up to four functions, each run in a subshell once the one before has passed:
#   packages_NAME  gets Debian packages; before all else, since apt may replace libc or the compiler
#   install_NAME   downloads and installs the rest; one at a time, since they share .venv
#   build_NAME     compiles; one at a time, in the CPU time that the tests leave
#   test_NAME      tests; one at a time, and in the foreground
# Once all is built, the tests of $side_stages take the CPU time that the others leave.
# The output is shown as if they had run one after the other.

# run_step PHASE STAGE: leaves its status in $notes/PHASE.STAGE, and its time in $notes/times.
run_step() {
    local step=$1_$2 status=0 TIMEFORMAT
    TIMEFORMAT=$(printf '%-8s %-8s' "$2" "$1")' %0R s, with %0U + %0S s of CPU'
    if declare -F "$step" >/dev/null; then
        # Within a condition, bash would ignore the step's `set -e`.
        set +e
        { time { (set -e; "$step" 2>&3 3>&-); }; } 3>&2 2>>"$notes/times"
        status=$?
        set -e
    fi
    end_step "$1" "$2" "$status"
}

end_step() { echo "$3" >"$notes/$1.$2"; }
await_step() { until [[ -s $notes/$1.$2 ]]; do sleep 0.2; done; }
has_passed() { await_step "$1" "$2" && (($(<"$notes/$1.$2") == 0)); }

# run_lane EARLIER_PHASE PHASE STAGE...
run_lane() {
    local earlier=$1 phase=$2 stage
    shift 2
    if (($# > 1)); then renice -n 19 -p "$BASHPID" >/dev/null || true; fi
    for stage; do
        if has_passed "$earlier" "$stage"; then
            run_step "$phase" "$stage" &>>"$notes/$phase.$stage.log"
        else
            end_step "$phase" "$stage" 1
        fi
    done
}

show_step() {
    await_step "$1" "$2" &
    touch "$notes/$1.$2.log"
    tail --lines=+1 --follow --sleep-interval=0.1 --pid=$! "$notes/$1.$2.log"
}

stop_lanes() {
    local lane
    for lane in "${lanes[@]}"; do kill -- "-$lane" 2>/dev/null || true; done
    rm -rf "$notes"
}

is_among() { [[ " ${*:2} " == *" $1 "* ]]; }

# run_side_lane LAST_BUILT STAGE...
run_side_lane() {
    await_step build "$1"
    run_lane build test "${@:2}"
}

# run_stages STAGE...: all of them, whichever fail.
run_stages() {
    local stage failed=() aside=()
    for stage; do
        if is_among "$stage" "${side_stages[@]}"; then aside+=("$stage"); fi
    done
    ((${#aside[@]} < $#)) || aside=()
    notes=$(mktemp -d) lanes=()
    trap stop_lanes EXIT
    for stage; do run_step packages "$stage"; done
    set -m # a process group for each lane
    run_lane packages install "$@" </dev/null &
    lanes+=($!)
    run_lane install build "$@" </dev/null &
    lanes+=($!)
    run_side_lane "${@: -1}" "${aside[@]}" </dev/null &
    lanes+=($!)
    set +m
    for stage; do
        step "Stage: $stage"
        show_step install "$stage"
        show_step build "$stage"
        if is_among "$stage" "${aside[@]}"; then
            show_step test "$stage"
        elif has_passed build "$stage"; then
            run_step test "$stage"
        else
            end_step test "$stage" 1
        fi
        has_passed test "$stage" || failed+=("$stage")
    done
    wait "${lanes[@]}"
    lanes=()
    step "Times"
    for stage; do grep "^$stage " "$notes/times" >&2; done
    ((${#failed[@]} == 0)) || fail "these stages failed: ${failed[*]}"
    step "Passed: $*"
}
