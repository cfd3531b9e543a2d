# shellcheck shell=bash disable=SC2154
# What `cargo build` needs beyond Rust, and what saves it from compiling RocksDB.

# The version that librocksdb-sys in Cargo.lock bundles: its headers make the bindings.
rocksdb_version=11.8
clang_version=19
openssl_version=3

need_build_tools() {
    have cargo || die "missing cargo. Install Rust with rustup, and put ~/.cargo/bin on PATH."
    have "${CC:-cc}" && have "${CXX:-c++}" ||
        die "missing a C or C++ compiler. Install both (Debian: build-essential)."
    need_libclang
    need_openssl
    need_rocksdb
}

need_libclang() {
    if [[ -n ${LIBCLANG_PATH:-} ]] || system_has_libclang; then return; fi
    local name=libclang-$clang_version
    # The library alone lacks stddef.h and the other builtin headers, which come with the compiler.
    conda_or_explain "$name" "libclang (Debian: libclang-dev)" \
        "libclang13=$clang_version" "clang-$clang_version"
    export LIBCLANG_PATH=$cache/$name/lib
    export BINDGEN_EXTRA_CLANG_ARGS="-resource-dir '$LIBCLANG_PATH/clang/$clang_version' ${BINDGEN_EXTRA_CLANG_ARGS:-}"
}

# Whether bindgen will find both the library and its builtin headers by itself.
system_has_libclang() {
    # Apple's command line tools, which supply cc, include it.
    [[ $OSTYPE == darwin* ]] && return
    any_exists /usr/{,local/}{lib*,lib*/*,lib*/llvm*/lib*,llvm*/lib*}/libclang{,-[0-9]*}.so* &&
        any_exists /usr/{,local/}{lib*,lib*/llvm*/lib*,llvm*/lib*}/clang/*/include/stddef.h
}

any_exists() {
    local path
    for path; do [[ -e $path ]] && return; done
    return 1
}

# librdkafka needs it for TLS and SCRAM.
need_openssl() {
    if [[ -n ${OPENSSL_DIR:-}${OPENSSL_LIB_DIR:-} ]] || system_has_openssl; then return; fi
    local name=openssl-$openssl_version
    conda_or_explain "$name" "OpenSSL's headers (Debian: libssl-dev and pkg-config)" \
        "libopenssl-static=$openssl_version"
    # Statically, so that the binary runs without the cache folder.
    export OPENSSL_DIR=$cache/$name OPENSSL_STATIC=1
}

# Whether openssl-sys will find it by itself.
system_has_openssl() {
    "${PKG_CONFIG:-pkg-config}" --exists openssl 2>/dev/null ||
        any_exists {/opt/homebrew,/usr/local}/opt/openssl@3/include/openssl/ssl.h
}

need_rocksdb() {
    # These are librocksdb-sys's own settings, so whoever set one has chosen already.
    [[ -n ${ROCKSDB_LIB_DIR:-} || ${ROCKSDB_COMPILE:-} == @(1|true) ]] && return
    local static=$cache/rocksdb-$rocksdb_version/static
    if ! has_archives "$static"; then
        if [[ $(uname -sm) != "Linux x86_64" ]] || ! getconf GNU_LIBC_VERSION >/dev/null 2>&1; then
            say "no prebuilt RocksDB for this platform; cargo compiles it, once per profile."
            return
        elif ! have micromamba; then
            say "cargo compiles RocksDB, which takes tens of minutes, once per profile."
            say "With micromamba on PATH, a prebuilt one is used instead."
            return
        fi
        locked rocksdb fetch_rocksdb "$static"
    fi
    export ROCKSDB_LIB_DIR=$static ROCKSDB_STATIC=1 SNAPPY_LIB_DIR=$static SNAPPY_STATIC=1
}

has_archives() { [[ -f $1/librocksdb.a && -f $1/libsnappy.a && -f $1/libstdc++.a ]]; }

# conda-forge's RocksDB calls into a newer libstdc++ than most systems have, and into a snappy
# function that the crate's bundled copy lacks, so all three are linked statically. 1.1.7 is
# conda-forge's last snappy with a static library.
fetch_rocksdb() {
    local static=$1 staging=$1.partial
    has_archives "$static" && return
    say "installing RocksDB $rocksdb_version in $cache"
    rm -rf "$staging"
    conda_env "$staging/rocksdb" --no-deps "rocksdb=$rocksdb_version.*=*_default" ||
        die "cannot install a prebuilt RocksDB. Try again, or set ROCKSDB_COMPILE=1 to compile it."
    conda_env "$staging/cxx" --no-deps libstdcxx-devel_linux-64
    conda_env "$staging/snappy" --no-deps snappy=1.1.7
    mkdir "$staging/static"
    cp "$staging"/{rocksdb/lib/librocksdb.a,cxx/lib/gcc/*/*/libstdc++.a,snappy/lib/libsnappy.a} \
        "$staging/static"
    rm -rf "$static"
    mv "$staging/static" "$static"
    rm -rf "$staging"
}
