"""With `--log-format json`, all that the server writes to standard error is JSON."""

import json
import subprocess
from datetime import datetime

from cases import FIXTURES

OPTIONS = ["--log-format", "json", "--device", "cpu", "--grpc", "127.0.0.1:0", "--http", "off"]


def test_each_line_is_one_object_with_typed_fields(binary, tmp_path):
    (tmp_path / "add").symlink_to(FIXTURES / "add")
    (tmp_path / "broken.pte").write_text("no program")
    (tmp_path / 'two\n"lines".pte').write_text("")

    events = []
    with subprocess.Popen([binary, "serve", tmp_path, *OPTIONS], stderr=subprocess.PIPE) as process:
        try:
            for line in process.stderr:
                events.append(json.loads(line))
                if events[-1]["message"] == "ready":
                    process.terminate()
        finally:
            process.kill()

    assert all(datetime.fromisoformat(event["timestamp"]).tzinfo for event in events)
    by_message = {event["message"]: event for event in events}
    loaded, failed = by_message["loaded"], by_message["failed to load"]
    assert (loaded["level"], loaded["model"], loaded["version"]) == ("INFO", "add", 1)
    assert isinstance(loaded["ms"], int)
    assert (failed["level"], failed["model"]) == ("WARN", "broken")
    assert any("lines" in str(event) for event in events)
    assert "draining" in by_message


def test_the_error_that_stops_the_server_is_json_too(binary, tmp_path):
    command = [binary, "serve", tmp_path / "nonesuch", *OPTIONS, "--log", "off"]
    done = subprocess.run(command, capture_output=True, timeout=60)
    event = json.loads(done.stderr)
    assert (done.returncode, event["level"]) == (1, "ERROR")
    assert "nonesuch" in event["reason"]


def test_the_demo_invites_in_json(binary):
    events, both = [], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([binary, "serve", *OPTIONS], **both) as process:
        try:
            for line in process.stdout:
                events.append(json.loads(line))
                if events[-1]["message"] == "ready":
                    process.terminate()
        finally:
            process.kill()

    (command,) = (event["command"] for event in events if "command" in event)
    assert " run digits --server http://127.0.0.1:" in command
