# shellcheck shell=bash disable=SC2154
# The linters. All but Rust's are pinned, so that a new release cannot fail unchanged code.

ruff_version=0.16
mypy_version=2.3
typescript_version=5.9

need_rust_linters() {
    if cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1; then return; fi
    have rustup || die "missing rustfmt or clippy. Install them from where your Rust came from."
    rustup component add rustfmt clippy
}

need_python_linters() {
    local name=ruff-$ruff_version-mypy-$mypy_version
    cached "$name" fetch_python_linters
    PATH=$cache/$name/bin:$PATH
}

fetch_python_linters() {
    if have micromamba; then
        conda_env "$1" "ruff=$ruff_version" "mypy=$mypy_version"
    else
        python3 -m venv "$1" ||
            die "ruff and mypy need micromamba, or Python with venv (Debian: python3-venv)."
        "$1/bin/pip" install --quiet "ruff==$ruff_version.*" "mypy==$mypy_version.*"
    fi
}

need_typescript() {
    local name=typescript-$typescript_version
    cached "$name" fetch_typescript
    PATH=$cache/$name/bin:$PATH
    # conda's tsc finds itself by this.
    export CONDA_PREFIX=$cache/$name
}

fetch_typescript() {
    if have micromamba; then
        conda_env "$1" "typescript=$typescript_version"
    else
        have npm || die "tsc needs micromamba, or npm (Debian: npm)."
        npm install --silent --global --prefix "$1" "typescript@$typescript_version"
    fi
}
