# shellcheck shell=bash
# Ctrl-C reaches every process of a run, but SIGTERM only the one that it is sent to. We hand both on.

descendants() {  # PID
    local status
    { grep -ls "^PPid:[[:space:]]*$1\$" /proc/[0-9]*/status || true; } | while read -r status; do
        echo "${status//[!0-9]/}"
        descendants "${status//[!0-9]/}"
    done
}

end_run() {  # PID STATUS
    trap : INT TERM
    local pids
    mapfile -t pids < <(descendants "$1")
    kill -TERM "$1" "${pids[@]}" 2>/dev/null || true
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done  # until jobs have ended, or are cancelled
    exit "$2"
}

# Bash runs a trap only between commands, so the work goes on in the background.
stoppable() {  # COMMAND...
    (trap 'exit 143' TERM; "$@") <&0 &
    worker=$!
    trap 'end_run "$worker" 130' INT
    trap 'end_run "$worker" 143' TERM
    wait "$worker"
}
