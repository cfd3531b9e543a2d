<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars of PostgreSQL's JDBC driver, which a test runs. test-tools.sh sets the version. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>sonde</groupId>
  <artifactId>test-jdbc-driver</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.postgresql</groupId>
      <artifactId>postgresql</artifactId>
      <version>${driver.version}</version>
    </dependency>
  </dependencies>
</project>
