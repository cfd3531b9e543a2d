# shellcheck shell=bash disable=SC2154
# The programs that the tests run: Java, Apache Kafka, grpcurl and mongod.

kafka_version=4.1.1

# The tests find everything through one folder of links, wherever it is installed.
need_test_tools() {
    export SONDE_TEST_TOOLS=$cache/tools
    locked tools link_test_tools
}

link_test_tools() {
    mkdir -p "$SONDE_TEST_TOOLS/bin"
    link_java
    link_program grpcurl grpcurl grpcurl
    link_program mongod mongodb-8 'mongodb=8'
    cached "kafka-$kafka_version" fetch_kafka
    link "$cache/kafka-$kafka_version" "$SONDE_TEST_TOOLS/kafka"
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
fetch_kafka() {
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
    JAVA_HOME=$java_home "$mvn" --batch-mode --quiet --file "$scripts/kafka-pom.xml" \
        -Dmaven.repo.local="$cache/maven-repository" -Dkafka.version="$kafka_version" \
        -DoutputDirectory="$1" -DincludeScope=runtime \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
}
