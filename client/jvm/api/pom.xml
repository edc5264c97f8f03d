<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>dev.pteron</groupId>
    <artifactId>pteron-parent</artifactId>
    <version>0.1.0</version>
  </parent>

  <artifactId>pteron-api</artifactId>
  <name>pteron-api</name>
  <description>The classes that callers use, on any platform.</description>

  <properties>
    <module.name>dev.pteron</module.name>
  </properties>

  <dependencies>
    <dependency>
      <groupId>io.grpc</groupId>
      <artifactId>grpc-protobuf-lite</artifactId>
    </dependency>
    <dependency>
      <groupId>io.grpc</groupId>
      <artifactId>grpc-stub</artifactId>
    </dependency>
    <dependency>
      <groupId>org.jspecify</groupId>
      <artifactId>jspecify</artifactId>
      <version>1.0.0</version>
    </dependency>
    <dependency>
      <groupId>io.grpc</groupId>
      <artifactId>grpc-inprocess</artifactId>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-antrun-plugin</artifactId>
        <executions>
          <!-- Our stubs get a package of their own, so that they never clash with a user's. -->
          <execution>
            <id>private-stubs</id>
            <phase>initialize</phase>
            <goals>
              <goal>run</goal>
            </goals>
            <configuration>
              <target>
                <delete dir="${project.build.directory}/proto"/>
                <copy todir="${project.build.directory}/proto" encoding="UTF-8" preservelastmodified="true">
                  <fileset dir="${checkout}/proto" includes="pteron/v1/pteron.proto pteron/v1/text.proto"/>
                  <filterchain>
                    <replacestring from="dev.pteron.proto.v1" to="dev.pteron.internal.proto"/>
                  </filterchain>
                </copy>
              </target>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <groupId>io.github.ascopes</groupId>
        <artifactId>protobuf-maven-plugin</artifactId>
        <version>3.10.3</version>
        <executions>
          <execution>
            <goals>
              <goal>generate</goal>
            </goals>
            <configuration>
              <protocVersion>${protoc.version}</protocVersion>
              <sourceDirectories>
                <sourceDirectory>${project.build.directory}/proto</sourceDirectory>
              </sourceDirectories>
              <ignoreProjectDependencies>true</ignoreProjectDependencies>
              <liteOnly>true</liteOnly>
              <binaryMavenPlugins>
                <binaryMavenPlugin>
                  <groupId>io.grpc</groupId>
                  <artifactId>protoc-gen-grpc-java</artifactId>
                  <version>${grpc.version}</version>
                  <options>lite</options>
                </binaryMavenPlugin>
              </binaryMavenPlugins>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <!-- For the documentation that an IDE shows. -->
      <plugin>
        <artifactId>maven-source-plugin</artifactId>
        <version>3.4.0</version>
        <executions>
          <execution>
            <goals>
              <goal>jar-no-fork</goal>
            </goals>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>animal-sniffer-maven-plugin</artifactId>
      </plugin>
    </plugins>
  </build>
</project>
