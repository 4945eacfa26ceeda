"""Ways to run bytes through a stream, and secret-looking values that are built at run time."""

import base64
import json
import random
import string

from otel_sandbox._schema import INFO
from otel_sandbox._settings import Settings
from otel_sandbox._text.pieces import Block, Failure
from otel_sandbox._text.redact import redactor_for
from otel_sandbox._text.stream import TextStream
from tests.text.runtimes import RECORDED

GONE = "[REDACTED]"


def new_stream(environ=None, **settings):
    chosen = Settings(**settings)
    return TextStream(chosen, redactor_for(chosen, environ or {}))


def run(*reads, **settings):
    """The records of a stream that gets these reads with no pause, and ends."""
    stream = new_stream(**settings)
    pieces = [piece for data in reads for piece in stream.feed(data, 0.0)]
    return records(pieces + stream.close())


def redacted(text, environ=None, **settings):
    """As a string and as a stream, which must agree."""
    result = redactor_for(Settings(**settings), environ or {}).text(text)
    assert "\n".join(bodies(run(text.encode() + b"\n", environ=environ, **settings))) == result
    return result


def across_pause(before, after, environ=None):
    """The text of a line that pauses between its two parts, and then ends."""
    stream = new_stream(environ)
    pieces = stream.feed(before.encode(), 0.0) + stream.flush()
    pieces += stream.feed(f"{after}\n".encode(), 1.0)
    return "".join(bodies(records(pieces)))


def records(pieces):
    """One item a record: (text, severity, partial) for a line, or the piece itself."""
    found = []
    for piece in pieces:
        if not isinstance(piece, Block):
            found.append(piece)
            continue
        *lines, after = piece.text.decode().split("\n")
        assert (len(lines), after) == (piece.line_count, "") and lines and 0 not in piece.text
        levels = piece.severities or [INFO] * len(lines)
        found += [(x, level, piece.partial) for x, level in zip(lines, levels, strict=True)]
    return found


def bodies(found):
    return [record[0] for record in found]


def failures(found):
    return [record for record in found if isinstance(record, Failure)]


def recorded(name):
    return (RECORDED / f"{name}.txt").read_bytes()


def split(data, rng, sizes):
    position = 0
    while position < len(data):
        size = rng.choice(sizes)
        yield data[position : position + size]
        position += size


def noise(length, seed=0, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(f"{seed}/{length}").choices(alphabet, k=length))


def _segment(claims):
    return base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")


TOKENS = {
    "openai": "sk-" + noise(48),
    "openai project": "sk-" + "proj-" + noise(40) + "_-" + noise(41),
    "anthropic": "sk-" + "ant-api03-" + noise(93),
    "github": "ghp" + "_" + noise(36),
    "github fine-grained": "github" + "_pat_" + noise(22) + "_" + noise(59),
    "gitlab": "glpat" + "-" + noise(20),
    "aws": "AKIA" + noise(16, alphabet=string.ascii_uppercase + "234567"),
    "google": "AIza" + noise(35),
    "google oauth": "ya29" + "." + noise(70),
    "slack": "xox" + "b-" + noise(12, alphabet=string.digits) + "-" + noise(24),
    "stripe": "sk_" + "live_" + noise(25),
    "hugging face": "hf" + "_" + noise(34),
    "npm": "npm" + "_" + noise(37),
    "pypi": "pypi" + "-Ag" + noise(80),
    "docker": "dckr" + "_pat_" + noise(27),
    "vault": "hvs" + "." + noise(90),
    "sendgrid": "SG" + "." + noise(23) + "." + noise(42),
    "age": "AGE-SECRET" + "-KEY-1" + noise(58).upper(),
    "gemini": "AQ" + ".Ab8" + noise(47),
    "bedrock": "AB" + "SK" + noise(118) + "==",
    "bedrock short-term": "bedrock-api" + "-key-" + noise(200),
    "github app": "ghs" + f"_1234567_{_segment({'alg': 'RS256'})}.{noise(60)}.{noise(61)}",
    "gitlab job": "glcbt" + "-64_" + noise(20),
    "vault batch": "hvb" + "." + noise(140),
    "grafana": "glc" + "_" + noise(99) + "=",
    "databricks": "da" + "pi" + noise(32, alphabet="0123456789abcdef"),
    "perplexity": "pplx" + "-" + noise(48),
    "replicate": "r8" + "_" + noise(37),
    "nvidia": "nvapi" + "-" + noise(30) + "_" + noise(33),
    "langsmith": "lsv2" + "_pt_" + noise(32, alphabet="0123456789abcdef") + "_" + noise(10),
    "jwt": f"{_segment({'alg': 'HS256'})}.{_segment({'sub': noise(9)})}.{noise(43)}",
}


def private_key(size=400, kind="RSA PRIVATE KEY"):
    """The lines of a PEM block of random bytes."""
    body = base64.b64encode(random.Random(size).randbytes(size)).decode()
    rows = [body[start : start + 64] for start in range(0, len(body), 64)]
    return [f"-----BEGIN {kind}-----", *rows, f"-----END {kind}-----"]
