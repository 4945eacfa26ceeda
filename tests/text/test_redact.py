import json
import os
import random
import re
import sysconfig
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import Redactor, redactor_for
from tests.text.samples import (
    GONE,
    TOKENS,
    across_pause,
    bodies,
    new_stream,
    noise,
    private_key,
    records,
    redacted,
    run,
)

VALUE = noise(23) + "7"


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize("line", ["{}", "key={} next", '{{"a": "x\\n{}"}}', "é {}, é"])
def test_provider_tokens(kind, line):
    assert redacted(line.format(TOKENS[kind])) == line.format(GONE)


@pytest.mark.parametrize(
    "line",
    [
        "> Authorization: Bearer {}",
        "authorization: basic {}",
        "{{'Authorization': 'token {}'}}",
        "using bearer {} now",
        "x-api-key: {}",
        "postgres://app:{}@db.test:5432/app",
        "redis://:{}@cache.test",
        "GET /v1?page=2&access_token={}&x=1",
        "DEPLOY_TOKEN={}",
        'declare -x DB_PASSWORD="{}"',
        "x-goog-api-key: {}",
        "Command '['deploy', '--token', '{}']' returned non-zero exit status 1.",
        "Command 'deploy --api-key {} now' timed out after 5 seconds",
        '{{"argv": ["deploy", "--client-secret", "{}"]}}',
        "+ psql --password={}",
        "+ curl -u me:{} https://host.test",
        "['curl', '--user', 'me:{}']",
        "{{'user': 'me', 'password': '{}'}}",
        "environ({{'DEPLOY_TOKEN': '{}'}})",
        '{{"accessToken":"{}","api_key": null}}',
    ],
)
def test_labelled_secrets(line):
    assert redacted(line.format(VALUE)) == line.format(GONE)


@pytest.mark.parametrize("password", ["pw", "p@ss:w0rd", "$uper!", "%40bc#d"])
def test_any_password_in_a_url(password):
    assert redacted(f"https://me:{password}@host.test/a@b") == f"https://me:{GONE}@host.test/a@b"


@pytest.mark.parametrize(
    "line",
    [
        "commit " + noise(40, alphabet="0123456789abcdef"),
        "task-scheduler-with-a-very-long-name-of-many-words",
        "uses bearer authentication",
        "http://localhost:8080/@scope/name git@host.test:a/b.git",
        "https://{user}:{password}@host.test https://me:${PASSWORD}@host.test",
        "API_TOKEN=$(cat token.txt) DB_PASSWORD=os.environ['X']",
        "http://localhost:3000?email=me@host.test",
        "usage: deploy [--password PASSWORD] [--api-key=API_KEY] --token $DEPLOY_TOKEN",
        "the --token argument is missing; try --token-file path/to/file or --password --verbose",
        '{"token": "wonderful", "eos_token": "<|endoftext|>", "max_tokens": "10000000"}',
        "docker run -u 1000:1000 image python -u main.py",
        "\n".join(private_key(kind="CERTIFICATE")),
        private_key()[0] + "\nis how a key begins\ndone",
    ],
)
def test_ordinary_text_is_untouched(line):
    assert redacted(line) == line


def test_a_variable_is_found_in_its_quoted_forms():
    value = 'pä ss"w\\ord/1'
    text = f"{value} {json.dumps(value)} {value!r} {quote(value, safe='')}"
    assert redacted(text, {"DB_PASSWORD": value}) == f"{GONE} \"{GONE}\" '{GONE}' {GONE}"


QUOTINGS = [
    quote,
    quote_plus,
    lambda value: quote(value, safe="!'()*"),
    lambda value: quote(value, safe="$&+=:@"),
    lambda value: re.sub("%..", lambda escape: escape[0].lower(), quote_plus(value)),
    lambda value: quote(quote_plus(value)),
    lambda value: "".join(f"%{byte:02X}" for byte in value.encode()),
]


@pytest.mark.parametrize("value", [f"{VALUE}+/~=", f"/{VALUE[:6]} (é) 100%!"])
def test_a_variable_is_found_in_any_url_quoting_and_across_any_pause(value):
    for form in (quoting(value) for quoting in QUOTINGS):
        line = f"GET /a%20b?v={form}&w=%2F"
        assert redacted(line, {"DB_PASSWORD": value}) == line.replace(form, GONE)
        for cut in range(len(line)):
            stream = new_stream({"DB_PASSWORD": value})
            pieces = stream.feed(line[:cut].encode(), 0.0) + stream.flush()
            pieces += stream.feed(line[cut:].encode(), 1.0) + stream.close()
            assert "".join(bodies(records(pieces))) == line.replace(form, GONE), cut


@pytest.mark.parametrize("name", ["SESSION_TOKEN", "TASK_{}_TOKEN"])
@pytest.mark.slow
def test_a_new_secret_for_each_task_takes_bounded_memory(name):
    def token(number):
        return random.Random(number).randbytes(10_000).hex()

    redactor = Redactor({"EARLY_KEY": noise(12)})
    tracemalloc.start()
    try:
        for number in range(600):
            redactor.learn({name.format(number): token(number)})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 6_000_000  # of the 12 MB that it was given
    kept = [noise(12), token(0), token(550), token(599)]
    assert redactor.text(" ".join(kept)) == " ".join([GONE] * 4)


def test_threads_may_learn_and_redact_at_once():
    redactor = Redactor({})

    def task(number):
        redactor.learn({"TASK_TOKEN": noise(20, number)})
        return redactor.text(f"{noise(20, number)} {TOKENS['github']}")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(task, range(200))) == {f"{GONE} {GONE}"}


def test_a_secret_across_a_pause_late_in_a_long_line():
    known, lead = f"p/{noise(250)}", "word " * 4000
    quoted = known
    for _ in range(2):
        quoted = "".join(f"%{byte:02X}" for byte in quoted.encode())
    cookies = "Cookie: " + "theme=dark; " * 400 + "sid="
    for label, secret in (("", known), ("", quoted), (cookies, VALUE)):
        for cut in (0, len(secret) - 1):
            before, after = lead + label + secret[:cut], f"{secret[cut:]} end"
            assert across_pause(before, after, {"A_TOKEN": known}) == f"{lead}{label}{GONE} end"


def test_a_variable_that_is_not_utf8():
    environ = {"A_TOKEN": os.fsdecode(b"caf\xe9-au-lait")}
    assert bodies(run(b"x caf\xe9-au-lait\n", environ=environ)) == [f"x {GONE}"]
    assert Redactor(environ).text(environ["A_TOKEN"]) == GONE


def test_a_variable_of_several_lines():
    value = f"pin1\n{noise(30)}\n{noise(31)}\nAb=="
    assert redacted(f"A={value}\npin1s", {"A_SECRET": value}) == "A=" + f"{GONE}\n" * 4 + "pin1s"


def test_a_very_long_variable():
    value = noise(20_000, alphabet="aé日")
    assert redacted(f"<{value}>", {"A_SECRET": value}) == f"<{GONE}>"


def test_secrets_that_overlap():
    environ = {"A_TOKEN": VALUE[:16], "B_TOKEN": VALUE[8:]}
    assert redacted(f"<{VALUE}>", environ) == f"<{GONE}>"


def test_a_colour_code_inside_a_secret():
    assert redacted(f"{VALUE[:5]}\x1b[01;31m{VALUE[5:]}\x1b[m", {"A_TOKEN": VALUE}) == GONE


@pytest.mark.parametrize("size", [48, 50, 400, 1190])
@pytest.mark.parametrize("row", ["{}", "web-1 | {}", "+{}", '    "{}\\n"'])
def test_a_private_key(size, row):
    key = private_key(size)
    *lines, after = redacted("\n".join(map(row.format, key)) + "\nnext").split("\n")
    assert [lines[0], lines[-1], after] == [row.format(key[0]), row.format(key[-1]), "next"]
    assert all(line.endswith(GONE) and len(line) <= len(row + GONE) for line in lines[1:-1])


@pytest.mark.parametrize("joint", ["\\n", " "])
def test_a_private_key_on_one_line(joint):
    key = private_key()
    assert redacted(f"<{joint.join(key)}>") == f"<{key[0]}{GONE}{key[-1]}>"


def test_a_key_with_headers_and_another_writers_line_inside():
    key = private_key(96)
    lines = [key[0], "Proc-Type: 4,ENCRYPTED", "", key[1], "step 2 of 3", key[2], key[3]]
    assert redacted("\n".join(lines)).split("\n") == [*lines[:3], GONE, lines[4], GONE, key[3]]


def test_a_key_that_never_ends_does_not_hide_the_stream():
    later = ["step 1 of 2"] * 10 + [noise(40)]
    assert redacted("\n".join(private_key()[:2] + later)).split("\n")[2:] == later


def test_the_users_patterns_and_names():
    settings = {"redact_patterns": (r"(?i)acct-(\d+)", "^x+$"), "redact_env": ("PIN",)}
    assert redacted("ACCT-12 4711\nxx\n", {"PIN": "4711"}, **settings) == f"{GONE} {GONE}\n{GONE}\n"


def test_learning_another_environment():
    redactor = Redactor({"A_TOKEN": noise(9)})
    redactor.learn({"B_TOKEN": noise(10), "PIN": "4711"}, ["PIN"])
    assert redactor.text(f"{noise(9)} {noise(10)} 4711") == f"{GONE} {GONE} {GONE}"


def test_text_that_was_harmless_is_redacted_once_it_is_known_as_a_secret(monkeypatch):
    redactor = Redactor(os.environ)
    assert redactor.attributes({"note": VALUE}) == {"note": VALUE}
    monkeypatch.setenv("LATER_TOKEN", VALUE)
    redactor.learn(os.environ)
    assert redactor.attributes({"note": VALUE}) == {"note": GONE}


def test_what_is_remembered_of_harmless_text_is_bounded():
    redactor = Redactor({})
    tracemalloc.start()
    try:
        for number in range(10_000):
            redactor.text(f"call {number:0100}")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 400_000


def test_attributes():
    token = TOKENS["github"]
    plain = {"input_tokens": 7, "cache_key": "abc", "token_count": 3, "has_password": True}
    given = {"db.password": "x", "auth": {"pin": 12}, "a": [{"apiKey": "y"}, (token,)], token: b"b"}
    assert Redactor({}).attributes(plain | given | {"raw": token.encode()}) == plain | {
        "db.password": GONE,
        "auth": {"pin": GONE},
        "a": [{"apiKey": GONE}, (GONE,)],
        GONE: b"b",
        "raw": GONE.encode(),
    }
    assert given["auth"] == {"pin": 12}


def test_attributes_that_contain_themselves():
    loop = []
    loop += [loop, loop]
    assert Redactor({}).attributes({"loop": loop}) == {"loop": ["...", "..."]}


@pytest.mark.parametrize(
    "argv",
    [
        ["tool", "--token", "{}", "file"],
        ["tool", "--api-key={}", "--no-password", "file", "--password-stdin", "file"],
        ["tool", "--token-file", "path", "--password", "--verbose", "-password", "{}"],
        ["env", "PGPASSWORD={}", "psql"],
        ["curl", "-u", "me:{}", "--user", "1000:1000"],
        ["sh", "-c", "login --password {} && DB_TOKEN={} run --max-tokens 5"],
        ["/bin/bash", "--login", "-c", "DB_TOKEN={} run --api-key \\\n  {} file"],
    ],
)
def test_arguments(argv):
    given = [word.replace("{}", "abc") for word in argv]
    assert Redactor({}).arguments(given) == [word.replace("{}", GONE) for word in argv]


def test_it_can_be_switched_off():
    token = TOKENS["github"]
    assert redacted(token, {"A_TOKEN": token}, redact=False) == token
    redactor = redactor_for(Settings(redact=False), {})
    redactor.learn({"A_TOKEN": token})
    assert redactor.attributes({"password": token}) == {"password": token}
    assert redactor.arguments(["--token", token]) == ["--token", token]


@pytest.mark.slow
def test_the_standard_librarys_source_is_left_alone():
    root = Path(sysconfig.get_path("stdlib"))
    redactor = Redactor({})
    lines, changed = 0, []
    for path in root.rglob("*.py"):
        if "site-packages" not in (name := path.relative_to(root)).parts:
            source = path.read_bytes().decode(errors="replace")
            pairs = zip(source.split("\n"), redactor.text(source).split("\n"), strict=True)
            changed += [(name, old.strip()) for old, new in pairs if old != new]
            lines += source.count("\n")
    print(
        f"{len(changed)} of {lines} lines", *(f"{name}: {old}" for name, old in changed), sep="\n"
    )
    assert lines > 100_000
    assert len(changed) < 80
    # Each stands where a real credential would.
    for _, old in changed:
        assert ("://" in old and "@" in old) or re.search("(?i)auth|pass|pwd|secret|token", old)
