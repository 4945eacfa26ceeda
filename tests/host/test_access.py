import pytest

from otel_sandbox.host import Receiver, Tokens
from otel_sandbox.host._web.server import tokens_for
from tests.host.sending import JSON, ask


@pytest.mark.parametrize("path", ["/", "/api/status", "/v1/logs"])
def test_only_loopback_names_are_answered(receiver, path):
    def status(host):
        return ask(receiver, path, b"{}" if "v1" in path else None, JSON | {"Host": host}).status

    own = ["localhost", f"LocalHost:{receiver.port}", "127.0.0.1:9000", "[::1]:80"]
    others = ["example.test", "localhost.example.test", "127.0.0.1.example.test:80", "a@localhost"]
    assert [status(host) for host in own + others] == [200] * 4 + [403] * 4


@pytest.mark.parametrize("offer", ["Bearer", "Bearer ", "Bearer another"])
def test_a_token_is_ignored_where_none_is_needed_and_an_empty_one_opens_nothing(receiver, offer):
    headers = JSON | {"Authorization": offer}
    assert ask(receiver, "/v1/logs", b"{}", headers).status == 200
    with Receiver(tokens=Tokens()) as guarded:
        assert ask(guarded, "/v1/logs", b"{}", headers).status == 401


def test_any_address_but_loopback_has_tokens():
    assert [tokens_for(a, None) for a in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    made = [tokens_for(address, None) for address in ("0.0.0.0", "::", "", "example.test")]
    assert len({token for tokens in made for token in (tokens.send, tokens.read)}) == 8


def test_the_send_token_cannot_read_and_the_read_token_cannot_send():
    with Receiver(tokens=Tokens()) as receiver:
        send, read = receiver.tokens.send, receiver.tokens.read

        def statuses(path, body=None):
            offers = [{}, *({"Authorization": f"Bearer {t}"} for t in ("é", send, read))]
            return [ask(receiver, path, body, JSON | offer).status for offer in offers]

        assert statuses("/v1/logs", b"{}") == [401, 401, 200, 401]
        for name in ("status", "failures", "calls", "workers", "search"):
            assert statuses(f"/api/{name}") == [401, 401, 401, 200]
        assert statuses("/api/download?worker=none") == [401, 401, 401, 404]
        assert statuses("/") == [200] * 4
        assert read not in str(receiver.environment()) + repr(receiver.tokens)


@pytest.mark.parametrize("pair", [("same", "same"), ("", "b"), ("a b", "c")])
def test_tokens_that_would_not_work_are_refused(pair):
    with pytest.raises(ValueError, match="token"):
        Tokens(*pair)


@pytest.mark.parametrize("path", ["/", "/app.js", "/api/status", "/missing.js", "/../__init__.py"])
def test_every_answer_has_the_policy(receiver, path):
    answer = ask(receiver, path)
    assert answer.status == (404 if "missing" in path or ".." in path else 200)
    policy = answer.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    assert answer.headers["X-Content-Type-Options"] == "nosniff"
    assert "Access-Control-Allow-Origin" not in answer.headers
