"""Copies of the example projects, built against the packages that `mvn install` installed."""

import json
import os
import secrets
import shutil
import subprocess
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
MAVEN = ["mvn", "--batch-mode", "--quiet"]
CLASS_PATH = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:build-classpath"
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
DIGITS = CHECKOUT / "models/digits/model.pte"
TEXT_MODELS = CHECKOUT / "tests/text_models"
GREEDY = json.loads((TEXT_MODELS / "greedy.json").read_text())


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def text_of(case):
    """The server leaves out the broken character at an answer's end."""
    return case["text"].rstrip("\ufffd")


def build(folder, *goals):
    """Returns the project's class path."""
    run(*MAVEN, *goals, CLASS_PATH, "-Dmdep.outputFile=class-path", cwd=folder)
    return (folder / "class-path").read_text()


def copy(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp(example) / "a folder with spaces"
    shutil.copytree(
        CHECKOUT / "examples" / example, folder, ignore=shutil.ignore_patterns("target")
    )
    return folder


@contextmanager
def demo(binary, *flags, **variables):
    command = [binary, "serve", "--grpc=127.0.0.1:0", "--http=off", "--print-addresses=on", *flags]
    environment = {**os.environ, **variables}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["grpc"]
        finally:
            server.kill()


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    folder = copy("java", tmp_path_factory)
    # The example names one platform, and the build made this machine's.
    (jar,) = (CHECKOUT / "client/jvm/desktop/target").glob("pteron-desktop-*-*_64.jar")
    pom = folder / "pom.xml"
    pom.write_text(pom.read_text().replace("linux-x86_64", "-".join(jar.stem.split("-")[-2:])))
    return folder, "target/classes:" + build(folder, "compile")


@pytest.fixture(scope="module")
def kotlin(tmp_path_factory):
    folder = copy("kotlin", tmp_path_factory)
    return folder, "target/classes:" + build(folder, "compile")


def test_a_plain_maven_project_runs_a_file_with_no_server(java):
    folder, _ = java
    shutil.copy(DIGITS, folder)
    assert "digit 7\n" in run(*MAVEN, "exec:java", "-Dexec.args=model.pte", cwd=folder)


def test_the_extracted_server_leaves_nothing_behind(java, tmp_path):
    folder, class_path = java
    command = [*JAVA, f"-Djava.io.tmpdir={tmp_path}", "-cp", class_path, "example.Classify"]
    assert run(*command, DIGITS, cwd=folder) == "digit 7\n"
    assert list(tmp_path.iterdir()) == []


def test_java_calls_a_server_with_tls_and_a_token(java, binary):
    folder, class_path = java
    certificate = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=test"
        " -addext subjectAltName=IP:127.0.0.1"
    )
    run(*certificate.split(), cwd=folder)
    key = secrets.token_hex(16)
    (folder / "token").write_text(key + "\n")
    tls = [f"--tls-cert={folder}/ca.pem", f"--tls-key={folder}/key.pem"]
    with demo(binary, *tls, PTERON_API_KEY=key) as address:
        command = [*JAVA, "-cp", class_path, "example.Production", f"https://{address}"]
        assert run(*command, "ca.pem", "token", cwd=folder) == "digit 7\n"


def test_java_holds_a_chat(java, binary):
    folder, class_path = java
    chat = GREEDY[7]
    with demo(binary, TEXT_MODELS, "--load=lazy") as address:
        command = [*JAVA, "-cp", class_path, "example.Chat", f"http://{address}", "f32"]
        said = run(*command, chat["messages"][0]["content"], cwd=folder)
    assert said == text_of(chat) + "\n"


def test_kotlin_calls_a_server_blocking_and_from_a_coroutine(kotlin, binary):
    folder, class_path = kotlin
    with demo(binary) as address:
        command = [*JAVA, "-cp", class_path, "example.ClassifyKt", f"http://{address}"]
        assert run(*command, cwd=folder) == "digit 7\n" * 2


def files_under(jar, prefix):
    folder = zipfile.Path(jar, prefix)
    return [file for file in folder.iterdir() if file.is_file()] if folder.exists() else []


def test_the_kotlin_example_survives_proguard_with_the_rules_in_its_jars(kotlin, binary, tmp_path):
    folder, class_path = kotlin
    shutil.copy(Path(__file__).with_name("proguard.xml"), tmp_path / "pom.xml")
    proguard = build(tmp_path)

    rules = [Path(__file__).with_name("app.pro").read_text()]
    for entry in class_path.split(":"):
        rules.append(f"-injars '{entry}'(!META-INF/**,!module-info.class)")
        if entry.endswith(".jar"):
            rules += [file.read_text() for file in files_under(entry, "META-INF/proguard/")]
            # The Android Gradle plugin joins the lists of services, which ProGuard doesn't.
            for file in files_under(entry, "META-INF/services/"):
                (folder / "joined/META-INF/services").mkdir(parents=True, exist_ok=True)
                with (folder / "joined/META-INF/services" / file.name).open("a") as joined:
                    print(file.read_text(), file=joined)
    (folder / "all.pro").write_text("\n".join([*rules, "-injars joined", "-outjars app.jar"]))
    run(*JAVA, "-cp", proguard, "proguard.ProGuard", "@all.pro", cwd=folder)

    with zipfile.ZipFile(folder / "app.jar") as jar:
        assert "dev/pteron/Session.class" not in jar.namelist(), "nothing was renamed"
    with demo(binary) as address:
        command = [*JAVA, "-cp", "app.jar", "example.ClassifyKt", f"http://{address}"]
        assert run(*command, cwd=folder) == "digit 7\n" * 2
    with demo(binary, TEXT_MODELS, "--load=lazy") as address:
        command = [*JAVA, "-cp", "app.jar", "example.StoryKt", f"http://{address}/f32"]
        story = GREEDY[1]
        assert run(*command, story["prompt"], cwd=folder) == story["prompt"] + text_of(story)
