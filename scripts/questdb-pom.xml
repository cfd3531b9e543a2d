<?xml version="1.0" encoding="UTF-8"?>
<!-- The QuestDB server that `make compare` starts. peers.sh sets the version. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>sonde</groupId>
  <artifactId>peer</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.questdb</groupId>
      <artifactId>questdb</artifactId>
      <version>${questdb.version}</version>
    </dependency>
  </dependencies>
</project>
