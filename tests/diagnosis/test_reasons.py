import pytest

from benchmarks.failures.score import diagnose, load, read, score
from otel_sandbox._diagnosis import exit_report, reasons
from otel_sandbox._diagnosis.failure import diagnose_exit, digest
from otel_sandbox._diagnosis.output_reason import find_evidence
from otel_sandbox._diagnosis.output_sample import kept_of
from otel_sandbox._diagnosis.reading import Reading
from otel_sandbox._schema import ProcessExit

CASES = load("tuning") + load("held_out")
# Users store these and alert on them: a release must not change one.
PINNED = {
    "pytest-assertion": "bd801891e9f3ba9a",
    "gcc-among-warnings": "531112cf16f0e086",
    "python-key": "68de2f371f22bdcf",
    "python-module": "38c4f74551991ea3",
    "curl-refused": "f4bb5699a107c0d8",
    "python-segfault": "625c651b2db405b1",
    "sleep": "bda9146c984d5acc",
    "silent": "8e33dd4ff9c2ee5b",
}


def diagnosed(text, **exit):
    ending = ProcessExit(7, "tool", **(exit or {"cause": "exited", "code": 1}))
    return diagnose_exit(exit_report.attributes(ending), digest(kept_of({"stderr": text})))


def test_the_recorded_failures_are_diagnosed_as_labelled():
    result = score(CASES)
    assert result.wrong == ["tar-full as unknown"]
    assert (result.blames_environment, result.unstable, result.shared) == ([], [], [])
    assert {case["reason"] for case in CASES} == set(reasons.ORIGINS)


def test_a_real_tool_stands_behind_every_rule():
    used = set()
    for case in CASES:
        evidence = find_evidence(Reading(read(case["runs"][0])))
        if evidence is not None and evidence.reason == case["reason"]:
            texts = [row.text for row in evidence.rows]
            rules = map(reasons.rule_for, texts, [*texts[1:], ""])
            used |= {rule for rule in rules if rule and rule.reason == case["reason"]}
    assert [rule for rule in reasons.RULES if rule not in used] == []


def test_fingerprints_do_not_change_between_releases():
    found = {c["name"]: diagnose(c["runs"][0]).fingerprint for c in CASES if c["name"] in PINNED}
    assert found == PINNED


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "2026-01-02T03:04:05Z ERROR pid 41 gave up",
            "2027-11-12T23:44:55.123Z ERROR pid 9 gave up",
        ),
        ("Mon Jan  5 10:00:01 error: 1 row lost", "Sat Dec 25 23:59:59 error: 870 rows lost"),
        ("error: bad file /tmp/tmpa_bcdefg/a.txt", "error: bad file /var/tmp/tmp.Zx81KqPwLm/a.txt"),
        ("error: bad file /tmp/job-qwertyui.csv", "error: bad file /tmp/job-8f_k2m9x.csv"),
        ("error: /home/ann/app/a.py is stale", "error: /srv/build/7/a.py is stale"),
        ("error: 10.0.0.7:5432 took 1.5s", "error: 192.168.1.20:6000 took 300ms"),
        ("error: commit 3fa9c1e is gone", "error: commit 00d41b7e55 is gone"),
        ("sh: 1: rg: not found", "bash: line 4: rg: command not found"),
        ("[rank0]: KeyError: 'a'", "[rank3]: KeyError: 'a'"),
        (
            "FAILED a.py::t[1]\nFAILED a.py::u",
            "FAILED a.py::u\nFAILED a.py::t[2]\nFAILED a.py::t[3]",
        ),
    ],
)
def test_instances_of_one_failure_share_a_fingerprint(one, other):
    assert diagnosed(one) == diagnosed(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("error: HTTP 404", "error: HTTP 500"),
        ("sh: 1: rg: not found", "sh: 1: fd: not found"),
        ("FAILED a.py::test_issue_1234", "FAILED a.py::test_issue_5678"),
        (
            "cat: /tmp/settings.json: No such file or directory",
            "cat: /tmp/accounts.json: No such file or directory",
        ),
        ("No module named 'sha256'", "No module named 'sha512'"),
        (
            "curl: (6) Could not resolve host: a.example",
            "curl: (6) Could not resolve host: b.example",
        ),
    ],
)
def test_different_failures_do_not(one, other):
    assert diagnosed(one).fingerprint != diagnosed(other).fingerprint


@pytest.mark.parametrize(
    "text", ["Aborted by the user", "FAILED to start", "5 sent, 3 failed in 2 batches"]
)
def test_a_word_alone_is_no_reason(text):
    assert diagnosed(text).reason == "unknown"


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        (
            "exception",
            "-e:1:in `<main>': undefined method `f' for Errno::ENOMEM:Class (NoMethodError)",
        ),
        (
            "exception",
            "a.rb:1:in `f': permission denied is bad (ArgumentError)\n\tfrom a.rb:2:in `<main>'",
        ),
        ("exception", "ImportError: cannot import name 'ConnectionError' from 'json'"),
        ("exception", "ModuleNotFoundError: No module named 'os.pth'; 'os' is not a package"),
        (
            "exception",
            "thread 'main' panicked at a.rs:1:12:\nassertion `left == right` failed\n"
            '  left: "permission denied"\n right: "ok"',
        ),
        (
            "exception",
            "E   KeyError: 'Permission denied'\nERROR test_a.py - KeyError: 'Permission denied'\n"
            "1 error in 0.73s",
        ),
        ("exception", "E   RuntimeError: no\nERROR test_a.py - RuntimeError: no\n1 error in 1s"),
        ("crash", "a.out: a.c:3: main: Assertion `errno==ENOMEM' failed."),
        ("syntax_error", "c.rb:2: syntax error, unexpected ( arg\n x = Errno::EACCES (\n      ^"),
        ("missing_file", "b.rb:1:in `require_relative': cannot load such file -- /a/b (LoadError)"),
        ("unknown", "/a/c.js:1\nconst a='ENOSPC'; throw 'bad'\n                  ^\nbad"),
        ("unknown", "1c1\n< raise PermissionError(x)\n---\n> raise MemoryError"),
        ("unknown", "net.py:12:    except ConnectionError:"),
        ("unknown", "+    } catch (UnknownHostException e) {"),
    ],
)
def test_an_error_that_is_only_named_is_not_the_environments(reason, text):
    assert diagnosed(text).reason == reason


def test_the_standard_library_is_not_the_programs_own_wherever_it_lies():
    def raised(function, lib):
        return diagnosed(
            f'Traceback (most recent call last):\n  File "/app/a.py", line 2, in {function}\n'
            f'  File "/usr/{lib}/python3.11/random.py", line 9, in choice\nIndexError: empty'
        )

    assert raised("deal", "lib") == raised("deal", "lib64") != raised("draw", "lib64")


def test_an_unset_variable_is_no_missing_command():
    def unset(name):
        ending = exit_report.attributes(ProcessExit(7, "bash", "exited", code=127))
        said = kept_of({"stderr": f"bash: line 1: {name}: unbound variable"})
        return diagnose_exit(ending, digest(said))

    assert unset("SRC").reason == "exception"
    assert unset("SRC").fingerprint != unset("DEST").fingerprint


def test_the_system_outranks_output():
    forged = "OSError: [Errno 28] No space left on device"
    assert diagnosed(forged)[:2] == ("disk_full", "output")
    assert diagnosed(forged, cause="signaled", signal=11)[:2] == ("crash", "system")
    assert diagnosed(forged, cause="oom", signal=9)[:2] == ("out_of_memory", "system")
    assert diagnosed(forged, cause="timeout", signal=15) == diagnosed("", cause="timeout", signal=9)


def test_a_message_that_the_program_went_on_from_is_no_evidence():
    message, rows = "connect: Connection refused", "\n".join(f"row {n}" for n in range(200))
    assert diagnosed(f"{rows}\n{message}").reason == "network"
    assert diagnosed(f"{message}\n{rows}").reason == "unknown"
    assert diagnosed(f"warning: {message}; using the cache").reason == "unknown"
    two_streams = kept_of({"stderr": message, "stdout": rows})
    assert digest(two_streams).reason == "network"
    assert digest(two_streams._replace(in_order=True)).reason == "unknown"
