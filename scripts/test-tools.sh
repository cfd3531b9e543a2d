# shellcheck shell=bash disable=SC2154
# The programs that the tests run: Java, Apache Kafka, grpcurl, promtool, libfaketime, Chromium,
# Mosquitto, MinIO, mongod, MongoDB's tools and drivers, PostgreSQL and its clients, and InfluxDB's
# and Confluent's Python clients.

kafka_version=4.1.1
java_driver_version=5.5.1
pymongo_version=4.15
senders=(influxdb==5.3.2 influxdb-client==1.50.0 'confluent-kafka[protobuf,schemaregistry]==2.16.2')
jdbc_driver_version=42.7.15
sql_clients=('psycopg[binary]==3.3.9' psycopg2-binary==2.9.13 sqlalchemy==2.1.9 pandas==3.1.1
    pyarrow==26.0.1 duckdb==2.0.1)

# The tests find everything through one folder of links, wherever it is installed.
need_test_tools() {
    export SONDE_TEST_TOOLS=$cache/tools
    locked tools link_test_tools
}

# The benchmarks start a broker too, but must not need root for a browser.
need_bench_tools() {
    export SONDE_TEST_TOOLS=$cache/tools
    locked tools link_servers_and_clients
}

link_test_tools() {
    link_servers_and_clients
    link_promtool
    link_libfaketime
    link_venv senders "${senders[@]}"
    link_postgres
    link_sql_clients
    link_program minio minio-server minio-server
    need_chromium
}

link_servers_and_clients() {
    mkdir -p "$SONDE_TEST_TOOLS/bin"
    link_java
    link_program grpcurl grpcurl grpcurl
    link_mongod
    link_mosquitto
    cached "kafka-$kafka_version" fetch_kafka
    link "$cache/kafka-$kafka_version" "$SONDE_TEST_TOOLS/kafka"
    link_mongo_clients
}

link_mongod() { link_program mongod mongodb-8 'mongodb=8'; }

link_mosquitto() {
    link_program mosquitto_sub mosquitto-2 'mosquitto=2'
    link_program mosquitto_passwd mosquitto-2 'mosquitto=2'
    local broker=$cache/mosquitto-2/sbin/mosquitto
    [[ -x $broker ]] || broker=$(PATH=$PATH:/usr/sbin command -v mosquitto) ||
        die "missing mosquitto. Put it on PATH (Debian: mosquitto)."
    link "$broker" "$SONDE_TEST_TOOLS/bin/mosquitto"
}

# link_venv NAME PACKAGE...: each list of packages has its own folder, so a change of version
# leaves the old one to the checkouts that use it.
link_venv() {
    local name=$1 folder
    shift
    folder=$name-$(cksum <<<"$*" | cut -d ' ' -f 1)
    cached "$folder" fetch_venv "$@"
    link "$cache/$folder" "$SONDE_TEST_TOOLS/$name"
}

fetch_venv() {
    local folder=$1
    shift
    python3 -m venv "$folder" || die "the tests need Python with venv (Debian: python3-venv)."
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"
}

link_postgres() {
    local program
    for program in postgres initdb psql; do
        link_program "$program" postgresql-18 'postgresql=18'
    done
}

link_sql_clients() {
    link_venv sql-clients "${sql_clients[@]}"
    cached "jdbc-driver-$jdbc_driver_version" fetch_jdbc_driver
    link "$cache/jdbc-driver-$jdbc_driver_version" "$SONDE_TEST_TOOLS/jdbc-driver"
}

link_mongo_clients() {
    local tool
    for tool in mongoimport mongoexport mongodump mongorestore; do
        link_program "$tool" mongo-tools mongo-tools
    done
    cached "java-driver-$java_driver_version" fetch_java_driver
    link "$cache/java-driver-$java_driver_version" "$SONDE_TEST_TOOLS/java-driver"
    cached "pymongo-$pymongo_version" fetch_pymongo
    link "$cache/pymongo-$pymongo_version" "$SONDE_TEST_TOOLS/pymongo"
}

fetch_pymongo() {
    if have micromamba; then
        conda_env "$1" "pymongo=$pymongo_version"
    else
        python3 -m venv "$1" ||
            die "pymongo needs micromamba, or Python with venv (Debian: python3-venv)."
        "$1/bin/pip" install --quiet "pymongo==$pymongo_version.*"
    fi
}

link() { [[ $2 -ef $1 ]] || ln -sfn "$1" "$2"; }

# link_program PROGRAM NAME SPEC: links the PROGRAM in conda's SPEC, whose version is known, or
# without micromamba the system's.
link_program() {
    local program=$1 name=$2 spec=$3
    if have "$program" && ! have micromamba; then
        link "$(command -v "$program")" "$SONDE_TEST_TOOLS/bin/$program"
    else
        conda_or_explain "$name" "$program" "$spec"
        link "$cache/$name/bin/$program" "$SONDE_TEST_TOOLS/bin/$program"
    fi
}

link_promtool() {
    if have promtool; then
        link "$(command -v promtool)" "$SONDE_TEST_TOOLS/bin/promtool"
    else
        cached promtool fetch_promtool
        link "$cache/promtool/promtool" "$SONDE_TEST_TOOLS/bin/promtool"
    fi
}

# conda-forge's Prometheus leaves it out.
fetch_promtool() {
    local package=prometheus
    need_apt_lists promtool prometheus
    # Later releases package it apart.
    if apt-cache show promtool 2>/dev/null | grep '^Package' >/dev/null; then package=promtool; fi
    unpack_program "$1" promtool "$package"
}

link_libfaketime() {
    local library
    for library in /usr/{lib,lib64,lib/*,local/lib}/faketime/libfaketimeMT.so.1; do
        [[ -e $library ]] && link "$library" "$SONDE_TEST_TOOLS/libfaketime.so" && return
    done
    cached libfaketime fetch_libfaketime
    link "$cache/libfaketime/libfaketimeMT.so.1" "$SONDE_TEST_TOOLS/libfaketime.so"
}

fetch_libfaketime() {
    need_apt_lists libfaketime libfaketime
    mkdir -p "$1"
    (
        cd "$1" || exit
        apt-get download -qq libfaketime || die "missing libfaketime. Install it."
        dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components 5 --wildcards '*/libfaketimeMT.so.1'
        rm ./*.deb
    )
}

# need_apt_lists PROGRAM PACKAGE
need_apt_lists() {
    { have apt-get && { apt-cache show "$2" >/dev/null 2>&1 || as_root apt-get update -qq; }; } ||
        die "missing $1. Put it on PATH (Debian: $2)."
}

# unpack_program FOLDER PROGRAM PACKAGE: only unpacks Debian's package, so that no service starts.
unpack_program() {
    mkdir -p "$1"
    (
        cd "$1" || exit
        apt-get download -qq "$3" || { as_root apt-get update -qq && apt-get download -qq "$3"; } ||
            die "missing $2. Put it on PATH (Debian: $3)."
        dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components 3 "./usr/bin/$2"
        dpkg-deb --field ./*.deb Version >version
        rm ./*.deb
    )
}

# conda-forge has neither, and the browser needs too many libraries to be unpacked in the cache.
need_chromium() {
    if have chromium && have chromedriver; then return; fi
    say "installing chromium and chromium-driver with apt"
    { have apt-get && as_root apt-get update -qq &&
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --yes --no-install-recommends chromium chromium-driver; } ||
        die "missing chromium or chromedriver. Put both on PATH (Debian: chromium chromium-driver)."
}

# It fails where sudo would ask for a password.
as_root() {
    if ((EUID == 0)); then "$@"; else have sudo && sudo --non-interactive "$@"; fi
}

link_java() {
    local java=$SONDE_TEST_TOOLS/bin/java
    [[ -x $java ]] && return
    if [[ $(java -version 2>&1) =~ version\ \"([0-9]+) ]] && ((BASH_REMATCH[1] >= 17)); then
        link "$(command -v java)" "$java"
    else
        conda_or_explain openjdk-17 "Java 17 or later (Debian: openjdk-17-jre-headless)" openjdk=17
        link "$cache/openjdk-17/lib/jvm/bin/java" "$java"
    fi
}

# No distribution packages the broker, but its jars are ordinary Maven artifacts.
fetch_kafka() { fetch_jars "$1" kafka-pom.xml -Dkafka.version="$kafka_version"; }

fetch_java_driver() { fetch_jars "$1" java-driver-pom.xml -Ddriver.version="$java_driver_version"; }

fetch_jdbc_driver() { fetch_jars "$1" jdbc-driver-pom.xml -Ddriver.version="$jdbc_driver_version"; }

# fetch_jars FOLDER POM PROPERTY
fetch_jars() {
    local mvn=mvn java_home trusted=/etc/ssl/certs/java/cacerts
    if ! have mvn; then
        conda_or_explain maven "Maven (Debian: maven)" --no-deps maven
        mvn=$cache/maven/bin/mvn
    fi
    java_home=$("$SONDE_TEST_TOOLS/bin/java" -XshowSettings:properties -version 2>&1 |
        sed -n 's/^ *java\.home = //p')
    # conda's Java has its own certificates, which leave out those that a site has added.
    if [[ $java_home -ef $cache/openjdk-17/lib/jvm && -r $trusted ]]; then
        export MAVEN_OPTS="-Djavax.net.ssl.trustStore=$trusted ${MAVEN_OPTS:-}"
    fi
    JAVA_HOME=$java_home "$mvn" --batch-mode --quiet --file "$scripts/$2" \
        -Dmaven.repo.local="$cache/maven-repository" "$3" \
        -DoutputDirectory="$1" -DincludeScope=runtime \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
}
