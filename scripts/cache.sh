# shellcheck shell=bash
# The cache folder, and how things are installed there.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sonde

say() { printf 'setup: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

# locked NAME COMMAND...: runs COMMAND while no other set-up holds NAME, with its output on stderr.
locked() {
    local name=$1
    shift
    mkdir -p "$cache/locks" || die "cannot write to $cache. Set XDG_CACHE_HOME to a folder of yours."
    (
        if have flock; then flock 9; fi
        "$@" >&2
    ) 9>"$cache/locks/$name"
}

# cached NAME COMMAND...: fills $cache/NAME by running COMMAND with that folder as its first
# argument, unless an earlier run finished doing so.
cached() { [[ -e $cache/$1/.installed ]] || locked "$1" fill "$@"; }

# A conda environment cannot be moved, so a folder is filled in place and stamped last. One without
# the stamp is what an interrupted run left, and is started again.
fill() {
    local name=$1 command=$2 folder=$cache/$1
    shift 2
    [[ -e $folder/.installed ]] && return
    say "installing $name in $cache"
    rm -rf "$folder"
    "$command" "$folder" "$@"
    touch "$folder/.installed"
}

# conda_env FOLDER SPEC...: installs packages from conda-forge, and from no other channel.
conda_env() {
    local folder=$1
    shift
    MAMBA_ROOT_PREFIX=$cache/mamba micromamba create --yes --quiet --prefix "$folder" \
        --override-channels --channel conda-forge "$@"
}

# conda_or_explain NAME WHAT SPEC...: installs SPEC as NAME, or tells the user to provide WHAT.
conda_or_explain() {
    local name=$1 what=$2
    shift 2
    [[ -e $cache/$name/.installed ]] || have micromamba ||
        die "missing $what. Install it, or put micromamba on PATH to have it installed in $cache."
    cached "$name" conda_env "$@"
}
