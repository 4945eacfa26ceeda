"""Short passwords, the code that looks like them, and both inside strings. All are made up."""

import json
import re

import pytest

from otel_sandbox._text.redact import Redactor
from tests.text import test_named_secrets, test_password_syntax
from tests.text.samples import GONE, TOKENS, across_pause, noise, redacted

SECRETS = r"""
DB_PASSWORD=«s3cr3t!»
DB_PASSWORD=«abc»
export DB_PASSWORD=«tiger»; run
PGPASSWORD=«my_pass_word» psql
POSTGRES_PASSWORD=«postgres»
MYSQL_PWD=«root» mysql
DB_PASS=«letmein»
DB_PASSWORD="«open the gate»"
DB_PASSWORD=«x7Kq(2Zp!»
password: «kQwZtR»
DB_PASSWORD=«-x7Kq2Zp»
DB_PASSWORD=«/x7Kq2Zp+aaB»
DB_PASSWORD=«@dmin123»
DB_PASSWORD=«!Qaz2wsx»
DB_PASSWORD=«$ecr3t!»
DB_PASSWORD=«#hash99»
DB_PASSWORD=«ab\ncd12345»
DB_PASSWORD=«a,b;c&d12345»
DB_PASSWORD=«john.doe»
DB_PASSWORD=«1234»
API_TOKEN=«abc123»
API_TOKEN=«abcdefghij»
GITHUB_TOKEN=«my.little_token»
myApp_TOKEN=«abcdefghij»
{"password": "«hunter2»"}
{"password":"«tiger»","user":"x"}
{"password": «123456», "user":"x"}
{"password": "«ab\"cd12»"}
{"password": "«ab\ncd12»"}
{"password": "«correct horse battery staple»"}
{"passwd": "«Open Sesame 9»"}
{'pwd': '«abc1»'}
{"pass": "«hunter2»"}
{"user": "a", "pw": "«hunter2»"}
{"client_secret": "«shh-1»"}
psk=«my_home_wifi»
wpa_passphrase=«my_home_wifi»
password: «hunter2»
password: «swordfish»
password: «Swordfish»
password: «my_home_wifi»
  POSTGRES_PASSWORD: «example»
  POSTGRES_PASSWORD: «Example»
      - POSTGRES_PASSWORD=«example»
config.yml:12:  password: «swordfish»
token: «my-little-secret»
token=«abc123»
password = «hunter2»
password = «my-pass-phrase»
password = '«pw1»'
Password: «hunter2»
INFO login user=bob password=«tiger» ok
INFO login user=bob, password=«hunter2», ok
INFO login with password: «hunter2» failed
INFO using password «hunter2»
the password is «hunter2»
Server=db;Uid=me;Pwd=«tiger»;Pooling=true
GET /login?user=a&password=«tiger»&x=1
User(name=bob, password=«hunter2»)
User(name='bob', password='«tiger»')
<password>«tiger»</password>
<add key="Password" value="«tiger»" />
{"name": "DB_PASSWORD", "value": "«tiger»"}
ENV DB_PASSWORD «hunter2»
CREATE USER a WITH PASSWORD '«tiger»';
alter user a with password '«tiger»';
CREATE USER a IDENTIFIED BY '«tiger»';
machine h login me password «tiger»
user.set_password("«hunter2»")
os.environ["DB_PASSWORD"] = "«tiger»"
spring.datasource.password=«tiger»
java -Ddb.password=«tiger» -jar a
psql --password=«tiger»
tool --password «hunter2» x
tool --password '«open the gate»' x
tool --pass «hunter2» x
keytool -storepass «changeit» -list
['tool', '--password', '«tiger»']
curl -u me:«tiger» http://x
docker login -u me -p «Zq8xW3Kd83hq7P»
docker login -p«Zq8xW3Kd83hq7P» -u me reg.test
docker login reg.test --username me -p "«a b c»"
['docker', 'login', '-u', 'me', '-p', '«tiger»']
helm registry login r.test -u me -p «tiger»
az login --service-principal -u id -p «a~b.c-1» --tenant t
redis-cli -h h -a «Hq7Pw21Kd83xW3» ping
mongosh "mongodb://h" -u a -p «tiger»
sqlcmd -S h -U sa -P «Tiger!1»
unzip -P «tiger» a.zip
7z x -p«tiger» a.7z
ldapsearch -x -D cn=a -w «tiger»
openssl rsa -passin pass:«tiger» -in k
echo «tiger» | docker login --password-stdin
echo 'root:«tiger»' | chpasswd
echo "«tiger»" | sudo -S ls
smbclient //h/s -U me%«tiger»
""".strip("\n").split("\n")
ORDINARY = r"""
def add_member(self, name, password=None):
return connect(url, auth=self.auth, **options)
AUTH_USER_MODEL='shop.Customer' python manage.py check
connect(password=pw)
connect(host, password=pw, x=1)
    password=raw,
    password=self.password
    password: str
    password: SecretStr
    password: str = None
    password: string;
    password = raw
    token=token,
f(DB_PASSWORD=settings.DB_PASSWORD)
input("Password: ")
print("password=" + x + "&y")
print("password="+x+"&y")
print(f"password={pw}")
if password == other:
password: The user's password.
Enter password:
docker run -p 80:80 mongo
docker run mongo -p 27017:27017
docker login -u me --password-stdin
docker login -u me -p $PW
docker login -u me -p "${PW}"
login -p -f root
last login from -port
unzip -p a.zip file
docker exec -u root:root c ls
grep -rn "password=" src/ | head
grep -rn 'password=' src/ --include='*.py'
grep -rn "password:" src/ --include="*.py"
grep --color "--password" file
sed -i 's/password=old/password=new/' f
use --password to set it
the --token is wrong
root ALL=(ALL) NOPASSWD: ALL
/etc/passwd: text
cat: /etc/passwd: denied
secret: true
error: invalid password: too-short
tests/test_x.py::test_password PASSED
tests/test_x.py::test_password[abc1] PASSED
auth/password.py:12:import os
src/secret:12:foo
password: 2026-01-05
password_min_length=8
settings.configure(SECRET_KEY='secret', DEBUG=True)
field_order = ['old_password', 'new_password1']
SYS_MEMFD_SECRET = 447
class VerificationToken(ProxyLLMObjectBase):
headers = {"x-api-key": self.resolved_api_key}
    api_key=fallback_api_key or default,
""".strip("\n").split("\n")


def in_json(text):
    return json.dumps({"out": f"a\n{text}\nerror: b"})


ESCAPINGS = [
    in_json,
    lambda text: repr(f'it\'s "so"\r\n{text}\r\n'.encode()),
    lambda text: in_json(in_json(text)),
    lambda text: "can't read " + repr(json.dumps([in_json(text)])),
]


def written_and_expected(form):
    return re.sub("[«»]", "", form), re.sub("«.*?»", GONE, form)


def test_only_what_is_written_as_a_credential_changes():
    redactor = Redactor({})
    for written, expected in map(written_and_expected, SECRETS + ORDINARY):
        assert redacted(written) == expected
        assert redactor.script(written) == expected


@pytest.mark.parametrize("value", ["{ej[iU^7Ku;t=AG", "We(E_S0!&z]rc", "<Le;4KKS[d@O-"])
def test_a_generated_password_may_look_like_code(value):
    assert redacted(f"DB_PASSWORD={value} run") == f"DB_PASSWORD={GONE} run"


def test_a_pause_inside_a_short_password_shows_none_of_it():
    for form in SECRETS:
        written, expected = written_and_expected(form)
        if " | " not in form:  # What reads the password is still to come.
            for cut in range(form.index("«") + 1, form.index("»")):
                assert across_pause(written[:cut], written[cut:]) == expected, cut


@pytest.mark.parametrize("escaped", ESCAPINGS)
def test_text_in_a_string_is_redacted_as_if_it_were_printed_plainly(escaped):
    forms = test_named_secrets.FORMS + test_password_syntax.FORMS
    texts = [form.replace("@", f"«{noise(32)}»") for form in forms]
    texts += [
        "A_PASSWORD=«q7Zp2LmX9v»\nsmtp_password: «w3Hn8BcT5s»\nB_TOKEN=«r4Vm7NpQ2x»\tnext",
        "- name: DB_PASSWORD\n  value: «tiger»",
        f"stripe_key:\t«{noise(32)}»\napi_key:\n  «{noise(32)}»",
        f"\x1b[1mpassword\x1b[0m=«tiger» \x1b[1m«{TOKENS['openai']}»\x1b[0m",
        "redis://me:«tiger»@host\nhttp://host:80\nme@host",
    ]
    redactor = Redactor({})
    for written, expected in map(written_and_expected, SECRETS + ORDINARY + texts):
        assert redactor.text(escaped(written)) == escaped(expected)


def test_escaped_text_without_its_quotes_and_across_any_pause():
    line = in_json("A_PASSWORD=«tiger»\nb_password: «hunter2»").replace(r"\u00ab", "«")
    for form in (whole := line.replace(r"\u00bb", "»"), whole[12:]):
        written, expected = written_and_expected(form)
        cuts = range(len(written))
        assert {across_pause(written[:cut], written[cut:]) for cut in cuts} == {expected}


@pytest.mark.parametrize("escaped", ESCAPINGS)
def test_a_variable_is_found_however_deep_it_is_escaped(escaped):
    value = "é\"a'\\b/<9"
    assert redacted(escaped(f"saw {value}."), {"A_SECRET": value}) == escaped(f"saw {GONE}.")


@pytest.mark.parametrize("length", [20, 34, 100, 1000])
def test_most_of_a_variable(length):
    value = noise(length)
    most = length * 2 // 3
    for piece in (value[:most], value[-most:], value[3 : 3 + most]):
        assert redacted(f"bad key {piece}...", {"A_KEY": value}) == f"bad key {GONE}..."
    assert redacted(hint := f"bad key {value[:6]}...{value[-4:]}", {"A_KEY": value}) == hint


def test_a_short_variable_counts_if_it_is_unlike_a_word():
    environ = {"DB_PASSWORD": "s3cr3t!", "A_PASSWORD": "admin", "KEY_HASH": "sha256"}
    assert redacted("s3cr3t! admin sha256", environ) == f"{GONE} admin sha256"
