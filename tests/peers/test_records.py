"""The readers of OTLP JSON Lines, which need no peer."""

import json

from tests.peers.records import read_logs


def request(body):
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": body}]}]}]})


def test_every_kind_of_value_becomes_a_python_value(tmp_path):
    values = [
        {"stringValue": ""},
        {"intValue": "-7"},
        {"doubleValue": "Infinity"},
        {"boolValue": False},
        {"bytesValue": "/wA="},
        {"kvlistValue": {"values": [{"key": "k", "value": {"arrayValue": {}}}]}},
        {},
    ]
    path = tmp_path / "logs.jsonl"
    path.write_text(request({"arrayValue": {"values": values}}) + "\n")
    [record] = read_logs(path)
    assert record.body == ["", -7, float("inf"), False, b"\xff\0", {"k": []}, None]


def test_a_line_that_is_still_being_written_is_left_for_later(tmp_path):
    path = tmp_path / "logs.jsonl"
    line = request({"stringValue": "whole"})
    path.write_text(f"{line}\n{line[:20]}")
    assert [record.body for record in read_logs(path)] == ["whole"]
