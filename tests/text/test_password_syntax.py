import pytest

from otel_sandbox._text.redact import Redactor
from tests.text.samples import GONE, across_pause, bodies, new_stream, noise, records, redacted

FORMS = r"""
mysql -p@
./mysql -uroot -p@
+ mysql -h db.internal.example.test -P 3306 --protocol=tcp -u root -p@ shop
/usr/bin/mysqldump shop -uroot -p'@' | gzip
docker exec db mariadb -uroot -p"@" -e 'select 1'
mariadb-dump -u me -p@ shop && echo done
Command '['mysql', '-u', 'root', '-p@']' returned non-zero exit status 1.
{"cmd": "mysqladmin -p@ ping"}
sshpass -p @ ssh me.test
sshpass -p@ scp a b
sshpass -v -p '@' ssh me.test
['sshpass', '-p', '@', 'ssh']
requests.get(url, auth=("me", "@"))
session.auth = (user, '@')
get(url, auth=HTTPBasicAuth('me', '@'), timeout=3)
{'auth': ('me', '@')}
psk=@
	psk="@"
WIFI_PSK=@
requirepass @
  requirepass "@"
redis.conf:12:masterauth @
redis-server --requirepass @ --port 6379
CONFIG SET requirepass @
echo "requirepass @" >> redis.conf
["redis-server", "--requirepass", "@"]
""".strip("\n").split("\n")
ORDINARY = r"""
mysql -u root -p shop
mysql -u root -p$MYSQL_PWD -P3306
mysql -u USER -p<password>
mysql -u USER -p[password]
mysql -u USER -pPASSWORD
['mysql', '-p', 'shop']
gcc -I/usr/include/mysql -pthread -lmariadb -pie-like a.c
find / -name mysql -prune -o -print
docker run --name mysql -p3306:3306 mysql
mysql -e 'select 1' && tar -pxzf a.tar
mysql --version; tar -pxzf a.tar
mysql is slower with -parallel
sshpass -p "$PASSWORD" ssh host
sshpass -e ssh -p 2222 host
the sshpass -p option is unsafe
avoid the sshpass -p option.
as for the sshpass -p option...
ssh db mysql -p\$MYSQL_PWD shop
sshpass -p \${PASS} ssh host
sh -c "mysql -p\"\$PW\" shop"
mysql -u USER -p\<password\>
{"usage": "mysql -pPASSWORD\nmore"}
auth=(user, password)
auth = ("basic", "digest")
auth=("user", "password")
auth = ("read", "write", "admin")
'OAuth': ('get_signature', 'encode_url'),
connect(psk=psk, identity=identity)
connect(psk=self.shared_key)
psk=load_key(path)
psk=None timeout=30
psk = derive_secret
key_mgmt=WPA-PSK
requirepass is not set in the configuration
you should configure requirepass first
pass --requirepass option to the server
CONFIG GET requirepass
requirepass <password>
requirepass ${REDIS_PASSWORD}
""".strip("\n").split("\n")


def with_any_pause(line):
    return {across_pause(line[:cut], line[cut:]) for cut in range(1, len(line))}


@pytest.mark.parametrize("form", FORMS)
def test_a_password_that_only_the_syntax_gives_away(form):
    for value in (noise(20), "opensesame", "Tr0ub4dor&3", "12345678"):
        assert redacted(form.replace("@", value)) == form.replace("@", GONE)
    line = form.replace("@", noise(20))
    assert with_any_pause(line) == {form.replace("@", GONE)}


@pytest.mark.parametrize("form", ["mysql -p'@' shop", 'psk="@"', "auth=('me', '@')"])
def test_a_quoted_password_may_hold_spaces(form):
    assert redacted(form.replace("@", "open the gate")) == form.replace("@", GONE)


@pytest.mark.parametrize("form", ["mysql -p@ shop", 'mysql -p"@" shop', "sshpass -p @ ssh"])
def test_a_password_may_hold_escapes_or_begin_like_a_sentence(form):
    escaped = (r"ab\$c123xyz", r"Secr\!t99", r"\$ecret99", r"ab\'cd123", r"ab\"cd123", r"ab\cd123")
    for value in (*escaped, "the.Quick99", "for:ever1", r"Password\!123", r"pass\$w0rd"):
        line = form.replace("@", value)
        assert {redacted(line), *with_any_pause(line)} == {form.replace("@", GONE)}


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("mysql -p@ shop", r"open\ the\ gate"),
        ("mysql -p'@' shop", r"abc\n123xyz"),
        ("psk=@", r"Secr\!t99abc"),
        (r'{"cmd": "mysql -p@\nnext"}', "opensesame"),
        (r'{"cmd": "mysql -p\"@\" shop"}', "opensesame"),
    ],
)
def test_a_backslash_ends_a_password_only_where_it_is_jsons_or_reprs(form, value):
    assert redacted(form.replace("@", value)) == form.replace("@", GONE)


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_text_is_untouched(line):
    assert redacted(line) == line


@pytest.mark.parametrize(
    "argv",
    [
        ["/usr/bin/mysql", "-e", "select 'é'; select 2", "", "-p@", "shop"],
        ["sshpass", "-p", "@", "ssh", "-p", "2222"],
        ["redis-server", "--requirepass", "@", "--port", "6379"],
    ],
)
def test_arguments(argv):
    for value in ("root", "it's a; gäte"):
        given = [word.replace("@", value) for word in argv]
        assert Redactor({}).arguments(given) == [word.replace("@", GONE) for word in argv]


def test_a_script_loses_only_the_password():
    script = "mysql -p{} shop && echo psk={} done"
    given = ["sh", "-c", script.format("root", noise(12))]
    assert Redactor({}).arguments(given) == ["sh", "-c", script.format(GONE, GONE)]


def test_a_line_that_only_names_the_program_does_not_wait():
    stream, line = new_stream(), "Starting MariaDB server"
    assert bodies(records(stream.feed(line.encode(), 0.0) + stream.flush())) == [line]


def test_quotes_that_never_close_are_read_once():
    line = r"auth=(me,\"xyz" * 20_000 + '" auth=(me, "@")'
    assert Redactor({}).text(line.replace("@", "opensesame")) == line.replace("@", GONE)
