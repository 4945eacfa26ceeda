"""Compares the diagnosis of recorded failures with their labels."""

import json
from pathlib import Path
from typing import NamedTuple

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.failure import Diagnosis, diagnose_exit, digest
from otel_sandbox._diagnosis.output_sample import Kept, OutputSample
from otel_sandbox._diagnosis.reasons import ORIGINS
from otel_sandbox._schema import ProcessExit

SETS = ("tuning", "held_out")


class Score(NamedTuple):
    failures: int
    wrong: list[str]
    blames_environment: list[str]  # for a failure that is labelled as the workload's
    unstable: list[str]  # its two runs got different fingerprints
    shared: list[str]  # it got the fingerprint of another failure


def load(name: str) -> list[dict]:
    lines = (Path(__file__).parent / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read(run: dict) -> Kept:
    sample = OutputSample()
    for stream, text in run["output"]:
        sample.add_text(stream, text)
    return sample.kept()


def diagnose(run: dict) -> Diagnosis:
    exit = exit_report.attributes(ProcessExit(None, **run["exit"]))
    return diagnose_exit(exit, digest(read(run)))


def score(cases: list[dict]) -> Score:
    result = Score(len(cases), [], [], [], [])
    owners: dict[str, str] = {}
    for case in cases:
        name, found = case["name"], [diagnose(run) for run in case["runs"]]
        if wrong := [one for one in found if one.reason != case["reason"]]:
            result.wrong.append(f"{name} as {wrong[0].reason}")
            if ORIGINS[case["reason"]] == "workload" and wrong[0].origin == "environment":
                result.blames_environment.append(name)
        if len({one.fingerprint for one in found}) > 1:
            result.unstable.append(name)
        if (owner := owners.setdefault(found[0].fingerprint, name)) != name:
            result.shared.append(f"{name} with {owner}")
    return result
