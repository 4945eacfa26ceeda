import string

import pytest

from tests.text.samples import GONE, across_pause, bodies, new_stream, noise, records, redacted

FORMS = r"""
  SEARCH_API_TOKEN: @
api_key: "@"  # rotated in May
- client-secret:    '@'
aws_secret_access_key = @
password=@
PassWord	=	@
spring.datasource.password:@
//registry.test/:_authToken=@
export stripe_key=@
TOKEN_2 ?= @
SEARCH_API_KEY = "@"
api_key: str | None = "@"
password: Optional[str] = "@"
api_key: SecretStr = SecretStr("@")
let api_key: &'static str = r#"@"#;
std::wstring token{"@"};
wchar_t *token = L"@";
api_key <- "@"
API_KEY ||= "@"
os.getenv("API_KEY") or "@"
process.env.API_KEY || '@'
process.env.API_KEY ?? '@'
api_keys = ["@"]
password: &shared @
**API key**: @
**Password:** @
<password><![CDATA[@]]></password>
next=%2Fa%3Ftoken%3D@
Config(user='me', api_key='@', retries=3)
Settings(token=SecretStr('@'))
os.environ["DEPLOY_TOKEN"] = "@"
os.environ.setdefault('DEPLOY_TOKEN', '@')
const apiKey = `@`;
apiKey := "@"
var authToken string = "@"
{User:me Password:@ Port:5432}
const API_KEY: &str = "@";
static const char api_key[] = "@";
#define API_KEY "@"
client.setPassword("@");
:secret_key_base => "@",
$config['db_pass'] = '@';
"SecretAccessKey" : "@",
{"token":"@"}
{\"auth\": \"@\"}
{"name": "DB_PASSWORD", "value": "@"}
<password>@</password>
<add key="ApiKey" value="@" />
Server=db;Uid=me;Pwd=@;Pooling=true
AccountName=a;AccountKey=@;EndpointSuffix=x
ENV API_TOKEN @
machine host.test login me password @
aws configure set aws_secret_access_key @
PRIVATE-TOKEN: @
Authorization: @
Ocp-Apim-Subscription-Key: @
Your API key is @
Secret Key: @
| api_key | @ |
Cookie: theme=dark; session=@; lang=en
< set-cookie: sid=@; Expires=Wed, 21 Oct 2026 07:28:00 GMT; HttpOnly
GET /blob?sv=2024-11-04&sig=@&sp=r
""".strip("\n").split("\n")
ALPHABETS = {
    string.ascii_letters + string.digits: (24, 32, 300),
    string.ascii_letters + string.digits + "+/": (40,),
    string.ascii_letters + string.digits + "-_": (43,),
    string.ascii_lowercase + string.digits: (25,),
    string.ascii_uppercase + "234567": (32,),
    string.ascii_letters: (32,),
    "0123456789abcdef": (32, 64),
}
DIGEST = noise(40, alphabet="0123456789abcdef")
ORDINARY = f"""
token = lexer.next_token()
api_key = os.environ["SEARCH_API_KEY"]
self.password = password2
secret = base64.b64decode(encoded_secret)
password = settings.DATABASE_PASSWORD_V2
auth_token = getAuthenticationTokenFromEnv
password: required
password: ${{{{ secrets.DB_PASSWORD }}}}
token: SomeLongType = default_token_for(user)
token = cached or fetch_token_from_server
token: <your-token-here>
api_key: your-api-key-here
api_key: xxxxxxxxxxxxxxxxxxxxxxxx
Password: ************
max_tokens=100000000 token_count: 123456789
tokenizer: Llama3Tokenizer128k
secret_name: db-credentials-7f9c6d5b4x
password_changed_at: 2026-01-05T10:00:00Z
private_key: /home/me/.ssh/id_ed25519
token: https://login.test/oauth2/v2.0/token
key: Linux-pip-{DIGEST}
cache_key={DIGEST} token_hash={DIGEST}
author: {DIGEST}
KeyError: '{DIGEST}'
unexpected token 'T_CONSTANT_ENCAPSED_STRING'
the password authentication failed for user
--- PASS: TestParse2Digits10 (0.00s)
PWD=/srv/x7Kq2Zp9Lm4Rt8Vw
Cookie: theme=solarized-dark; visits=1234567890123456
<Token object at 0x7f3a2c1b9d50>
""".strip("\n").split("\n")


@pytest.mark.parametrize("form", FORMS)
def test_a_token_after_a_secrets_name(form):
    values = [
        noise(length, seed, alphabet)
        for alphabet, lengths in ALPHABETS.items()
        for length in lengths
        for seed in range(3)
    ]
    text = "\n".join(form.replace("@", value) for value in values)
    assert redacted(text).split("\n") == [form.replace("@", GONE)] * len(values)


@pytest.mark.parametrize("value", ["Winter" + "2031!", "tr0ub" + "4dor&3", "a;b(c" + "9Zk]q#2x"])
@pytest.mark.parametrize("form", ["password: @", "db_pass = '@'", "passphrase=@ # mine"])
def test_a_password_that_a_person_chose(form, value):
    assert redacted(form.replace("@", value)) == form.replace("@", GONE)


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_text_is_untouched(line):
    assert redacted(line) == line


@pytest.mark.parametrize(
    "form",
    ["password: |\n  @", "api_key:\n  @", 'API_KEY = (\n    "@"\n)', "const token =\n  '@';"],
)
def test_a_value_on_the_line_after_its_name(form):
    assert redacted(form.replace("@", noise(32))) == form.replace("@", GONE)
    words = form.replace("@", "default_for_every_new_user")
    assert redacted(words) == words


@pytest.mark.parametrize(
    "form",
    [
        "https://{}@git.test/a.git",
        "https://{}:x-oauth-basic@git.test",
        "USER a IDENTIFIED BY '{}';",
    ],
)
def test_a_credential_that_only_its_place_gives_away(form):
    assert redacted(form.format(noise(32))) == form.format(GONE)
    assert redacted(user := "ssh://continuous-integration-runner@git.test") == user


def test_a_kubernetes_variable_whose_value_comes_in_a_later_read():
    text = "- name: API_TOKEN\n  value: {}\n- name: COMMIT\n  value: " + DIGEST
    assert redacted(text.format(noise(20))) == text.format(GONE)
    stream = new_stream()
    lines = text.format(noise(20)).split("\n")
    pieces = [piece for line in lines for piece in stream.feed(f"{line}\n".encode(), 0.0)]
    assert bodies(records(pieces)) == text.format(GONE).split("\n")


@pytest.mark.parametrize("form", FORMS)
def test_a_pause_inside_the_value_shows_none_of_it(form):
    before, after = form.split("@")
    for cut in (1, 5, 12):
        shown = across_pause(before + noise(32)[:cut], noise(32)[cut:] + after)
        assert shown == before + GONE + after


@pytest.mark.parametrize("prompt", ["Press any key to go on", "Password: ", "auth step 50%"])
def test_a_prompt_that_names_a_secret_does_not_wait(prompt):
    stream = new_stream({"A_TOKEN": f"Q/{noise(20)}"})
    assert bodies(records(stream.feed(prompt.encode(), 0.0) + stream.flush())) == [prompt]


def test_a_count_of_tokens_hides_no_secret_beside_it():
    text = '{"input_tokens": 812, "token": "@", "auth_tokens": 12345@}'
    assert redacted(text.replace("@", noise(32))) == text.replace("12345", "").replace("@", GONE)
