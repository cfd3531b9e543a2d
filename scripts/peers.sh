# shellcheck shell=bash disable=SC2154
# The systems that `make compare` measures beside Sonde.

chdb_version=4.5.1
# This is ClickHouse's own version.
chdb_core_version=26.11.1
duckdb_version=2.0.1
psycopg_version=3.3.9
questdb_version=9.3.4

need_peers() {
    local python=chdb-$chdb_core_version-duckdb-$duckdb_version-pymongo-$pymongo_version-psycopg-$psycopg_version
    export SONDE_TEST_TOOLS=$cache/tools SONDE_QUESTDB=$cache/questdb-$questdb_version
    locked tools link_peers
    cached "$python" fetch_python_peers
    cached "questdb-$questdb_version" fetch_questdb
    PATH=$cache/$python/bin:$SONDE_TEST_TOOLS/bin:$PATH
    if ! have influxd; then
        cached influxdb fetch_influxdb
        PATH=$cache/influxdb:$PATH
    fi
    if ! have victoria-metrics; then
        cached victoria-metrics fetch_victoria_metrics
        PATH=$cache/victoria-metrics:$PATH
        SONDE_VICTORIA_METRICS_VERSION=$(<"$cache/victoria-metrics/version")
        export SONDE_VICTORIA_METRICS_VERSION
    fi
}

link_peers() {
    mkdir -p "$SONDE_TEST_TOOLS/bin"
    link_java
    link_mongod
}

fetch_python_peers() {
    python3 -m venv "$1" || die "chdb needs Python 3.11 or later with venv (Debian: python3-venv)."
    "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile \
        "chdb==$chdb_version" "chdb-core==$chdb_core_version" "duckdb==$duckdb_version" \
        "pymongo==$pymongo_version.*" "psycopg[binary]==$psycopg_version"
}

fetch_questdb() { fetch_jars "$1" questdb-pom.xml -Dquestdb.version="$questdb_version"; }

fetch_influxdb() {
    need_apt_lists influxd influxdb
    unpack_program "$1" influxd influxdb
}

fetch_victoria_metrics() {
    need_apt_lists victoria-metrics victoria-metrics
    unpack_program "$1" victoria-metrics victoria-metrics
}
