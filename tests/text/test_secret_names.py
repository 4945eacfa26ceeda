import subprocess
import sys

import pytest

from otel_sandbox._text.redact import Redactor, secret_variables
from tests.text.samples import noise

VALUE = noise(14)
SECRET_NAMES = """
    OPENAI_API_KEY GITHUB_TOKEN PGPASSWORD MYSQL_PWD DB_PASS AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE
    npm_config__authToken apiKey SLACK_WEBHOOK_URL TOKEN_2
"""
OTHER_NAMES = """
    PWD OLDPWD PATH SSH_AUTH_SOCK GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM MAX_TOKENS TOKEN_FILE
    KEYBOARD MONKEY SSH_PUBLIC_KEY OTEL_SANDBOX_PASSTHROUGH _
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_looking_name_is_picked(name):
    assert secret_variables({name: VALUE, "HOME": "/home/someone"}) == {name: VALUE}


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_other_names_are_not(name):
    assert secret_variables({name: VALUE}) == {}


def test_short_values_and_file_paths_are_not_secrets():
    assert secret_variables({"USE_TOKEN": "true", "APP_CREDENTIALS": "/etc/app/key.json"}) == {}


def test_a_name_that_the_user_gives_counts_however_short_its_value():
    assert secret_variables({"PIN": "4711", "EMPTY": " "}, ["pin", "EMPTY"]) == {"PIN": "4711"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_HEADERS", f"team=red,Authorization=Bearer%20{VALUE}"),
        ("OTEL_EXPORTER_OTLP_LOGS_HEADERS", f"x-team = {VALUE} , team=red"),
        ("https_proxy", f"http://red:{VALUE}@proxy.test:3128"),
        ("HTTP_PROXY", f"red:{VALUE}@proxy.test:3128"),
        ("DATABASE_URL", f"postgres://red:%{ord(VALUE[0]):x}{VALUE[1:]}@db.test/app"),
    ],
)
def test_credentials_inside_a_value_are_secrets_on_their_own(name, value):
    redactor = Redactor(secret_variables({name: value}))
    assert redactor.text(f"red said {VALUE}") == "red said [REDACTED]"


def test_the_worker_can_use_the_light_parts_without_the_native_libraries():
    program = """
import sys
from otel_sandbox._settings import Settings
from otel_sandbox import _decode
from otel_sandbox._text import pieces, redact
redact.secret_variables({"A_TOKEN": "x" * 9})
redact.redactor_for(Settings(redact=False), {}).text("x")
print({"regex", "hyperscan"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
