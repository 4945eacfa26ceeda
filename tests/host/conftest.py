import os
import re

import pytest

from otel_sandbox.host import Receiver
from tests.host.browser import chromium, find_chromium
from tests.host.sending import Sandbox


@pytest.fixture
def receiver(tmp_path):
    with Receiver(db=tmp_path / "view.db") as running:
        yield running


@pytest.fixture
def sandbox():
    return Sandbox()


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the policy, or a request to another host."""
    with browser.new_context() as context:
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda m: re.search("Policy|Trusted", m.text) and faults.append(m.text))
        page.on("request", lambda r: "://127.0.0.1:" not in r.url and faults.append(r.url))
        yield page
    assert faults == []
