# Failures that the rules were written against. Each starts with "## name: reason", and is run by
# bash in an empty folder. $N is a number, and $PORT a closed port; both differ from run to run.

## pytest-assertion: test_failure
cat > test_cart.py <<EOF
import pytest
@pytest.mark.parametrize("n", range($N))
def test_item(n): pass
def test_total():
    print("Connection refused; No space left on device")
    assert sum([1, 2]) == 4
EOF
python -m pytest -v

## pytest-other-test: network
printf 'import socket\ndef test_ping():\n    socket.socket().connect(("127.0.0.1", %s))\n' $PORT > test_net.py
python -m pytest -q

## pytest-collection: missing_module
echo 'import absent_plugin' > test_a.py
python -m pytest -q

## unittest: test_failure
cat > test_dates.py <<EOF
import unittest
class Dates(unittest.TestCase):
    def test_leap(self): self.assertEqual(28, 29)
    def test_file(self): open("absent.csv")
EOF
python -m unittest

## jest: test_failure
echo '{}' > package.json
echo 'test("adds tax", () => { expect(1 + 2).toBe(4) }); test("is fine", () => {})' > tax.test.js
jest

## jest-import: missing_module
echo '{}' > package.json
echo 'require("absent-helper"); test("x", () => {})' > a.test.js
jest

## go-test: test_failure
go mod init shop 2>/dev/null
cat > shop_test.go <<EOF
package shop
import ("fmt"; "testing")
func TestPrice(t *testing.T) { t.Errorf("price: got %d, want %d", 3, 4) }
func TestErrorsAreWrapped(t *testing.T) { for i := range 40 + $N { t.Run(fmt.Sprint(i), func(*testing.T) {}) } }
EOF
go test -v

## go-test-build: compile_error
go mod init shop 2>/dev/null
printf 'package shop\nimport "testing"\nfunc TestA(t *testing.T) { total() }\n' > a_test.go
go test

## go-panic: exception
printf 'package main\nfunc pick(a []int) int { return a[%s] }\nfunc main() { pick(nil) }\n' $N > main.go
go run main.go

## go-deadlock: crash
printf 'package main\nfunc main() { <-make(chan int) }\n' > main.go
go run main.go

## go-module: missing_module
go mod init shop 2>/dev/null
printf 'package main\nimport _ "example.com/absent"\nfunc main() {}\n' > main.go
GOPROXY=off go build

## cargo-test: test_failure
cargo init -q --lib --name shop --vcs none
echo '#[test] fn rounds_up() { assert_eq!(7 / 2, 4); }' > src/lib.rs
cargo test --offline

## cargo-build: compile_error
cargo init -q --name shop --vcs none
echo 'fn main() { let unused = 1; let n: u32 = "seven"; }' > src/main.rs
cargo build --offline

## rust-panic: exception
echo 'fn main() { let v: Option<u8> = None; v.expect("a price is set"); }' > main.rs
rustc main.rs && ./main

## rust-unwrap-file: missing_file
echo 'fn main() { std::fs::read("prices.toml").unwrap(); }' > main.rs
rustc main.rs && ./main

## maven-test: test_failure
maven_project
cat > src/test/java/CartTest.java <<EOF
public class CartTest { @org.junit.Test public void total() { org.junit.Assert.assertEquals(4, 3); } }
EOF
mvn -B -ntp test

## maven-compile: compile_error
maven_project
echo 'class Cart { int total() { return price; } }' > src/main/java/Cart.java
mvn -B -ntp compile

## gradle-compile: compile_error
mkdir -p src/main/java; echo "apply plugin: 'java'" > build.gradle
echo 'class Cart { int total = "four"; }' > src/main/java/Cart.java
gradle --offline --no-daemon --console=plain compileJava

## java-exception: exception
echo 'class A { static int size(String s) { return s.length(); } public static void main(String[] a) { size(null); } }' > A.java
java A.java

## java-heap: out_of_memory
echo 'class A { public static void main(String[] a) { var b = new long[1 << 28]; } }' > A.java
java -Xmx64m A.java

## java-cause: network
cat > A.java <<EOF
class A { public static void main(String[] a) {
  try { new java.net.Socket("127.0.0.1", $PORT); } catch (Exception e) { throw new IllegalStateException("no database", e); } } }
EOF
java A.java

## gcc-among-warnings: compile_error
{ echo 'int first(void) { return missing_total; }'; for i in $(seq $((20 + N))); do echo "void f$i(void) { int unused; }"; done; } > cart.c
gcc -Wall -c cart.c

## gcc-link: compile_error
echo 'int total(void); int main(void) { return total(); }' > main.c
gcc main.c

## gcc-header: missing_module
echo '#include <absent/zip.h>' > main.c
gcc -c main.c

## clang-make: compile_error
echo 'struct A {}; int main() { return A().size; }' > main.cc
printf 'all:\n\tclang++ -Werror -c main.cc\n' > Makefile
make

## tsc: compile_error
echo 'const total: number = "four";' > cart.ts
tsc --noEmit cart.ts

## mypy: compile_error
printf 'def total() -> int:\n    return "four"\n' > cart.py
python -m mypy cart.py

## python-syntax: syntax_error
echo 'def total(:' > cart.py
python cart.py

## node-syntax: syntax_error
echo 'const total = ;' > cart.js
node cart.js

## bash-syntax: syntax_error
echo 'if true; then echo a; done' > job.sh
bash job.sh

## python-key: exception
printf 'def price(row):\n    return row["price"]\nprice({})\n' > job.py
python job.py

## python-other-key: exception
printf 'def price(row):\n    return row["cost"]\nprice({})\n' > job.py
python job.py

## python-volatile-message: exception
python -c '
import datetime, os, tempfile, uuid
raise RuntimeError(f"job {uuid.uuid4()} of pid {os.getpid()} left {object()} in {tempfile.mkdtemp(dir=os.getcwd())} at {datetime.datetime.now()}")'

## python-bug-in-handler: exception
cat > job.py <<EOF
import socket
try: socket.socket().connect(("127.0.0.1", $PORT))
except OSError as error: print("Connection refused: " + error)
EOF
python job.py

## python-bug-quoting-the-system: exception
python -c 'int("Permission denied")'

## python-import-name: exception
python -c 'from json import parse'

## python-json: exception
python -c 'import json; json.loads("{")'

## node-type: exception
echo 'function price(row) { return row.price }; price()' > job.js
node job.js

## python-module: missing_module
python -c 'import absent_numerics'

## node-module: missing_module
node -e 'require("absent-padding")'

## pip-absent: missing_module
python -m pip install --no-index absent-numerics

## pip-network: network
python -m pip install --retries 1 --index-url http://127.0.0.1:$PORT/simple absent-tables

## npm-network: network
npm install --fetch-retries 0 --registry http://127.0.0.1:$PORT absent-padding

## npm-script: command_not_found
echo '{"scripts": {"build": "absent-bundler src"}}' > package.json
npm run build

## curl-refused: network
curl -sS http://127.0.0.1:$PORT/

## python-urlopen: network
python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$PORT')"

## bash-command: command_not_found
absent-linter --fix

## make-command: command_not_found
printf 'all:\n\tabsent-cc main.c\n' > Makefile
make

## python-child-command: command_not_found
python -c 'import subprocess; subprocess.run("absent-formatter .", shell=True, check=True)'

## cat-file: missing_file
cat settings.ini

## python-file: missing_file
python -c 'import os; open(os.path.abspath("prices.csv"))'

## make-target: missing_file
echo 'all: parser.c' > Makefile
make

## script-not-executable: denied
echo true > deploy.sh
./deploy.sh

## python-write: denied
as_nobody /usr/bin/python3 -c 'open("/etc/shop.conf", "w")'

## dd-full: disk_full
dd if=/dev/zero of=/dev/full count=$N

## python-full: disk_full
python -c 'open("/dev/full", "wb", 0).write(b"x")'

## python-memory: out_of_memory
ulimit -v 500000
python -c 'bytearray(1 << 32)'

## cpp-bad-alloc: out_of_memory
echo 'int main() { return *new char[1ul << 40]; }' > main.cc
g++ main.cc; ulimit -v 500000; exec ./a.out

## python-fork: process_limit
printf 'import os\nos.fork()\n' > job.py
as_nobody prlimit --nproc=1 /usr/bin/python3 job.py

## python-descriptors: file_limit
ulimit -n $((20 + N))
python -c 'files = [open("/dev/null") for _ in range(99)]'

## file-size: file_limit
ulimit -f 1; exec head -c 9999 /dev/zero > big

## cpu-time: cpu_limit
ulimit -S -t 1; exec python -c 'while True: pass'

## python-segfault: crash
printf 'import ctypes\ndef peek():\n    ctypes.string_at(0)\nprint("No space left on device", flush=True)\npeek()\n' > job.py
exec python -X faulthandler job.py

## c-assert: crash
printf '#include <assert.h>\nint main(int n) { assert(n == 2); }\n' > main.c
gcc -w main.c; ./a.out; exit $?

## address-sanitizer: crash
printf '#include <stdlib.h>\nint main(void) { char *p = malloc(1); free(p); return *p; }\n' > main.c
gcc -g -fsanitize=address main.c; ./a.out

## sleep: timeout
exec sleep 600

## python-subprocess-timeout: timeout
python -c 'import subprocess; subprocess.run(["sleep", "9"], timeout=0.1)'

## sigkill: killed
exec python -c 'import os; os.kill(os.getpid(), 9)'

## git-usage: unknown
git log

## went-on: unknown
cat optional.ini 2>&1; seq -f 'row %g is in order' $((60 + N)); echo 'The totals differ.'; exit 1

## silent: unknown
exit 3

## node-relative-import: missing_file
node -e 'require("./prices")'

## python-threads: process_limit
as_nobody prlimit --nproc=1 /usr/bin/python3 -c 'import threading; threading.Thread().start()'

## shell-cpu-time: cpu_limit
ulimit -S -t 1; python -c 'while True: pass'; exit 1

## shell-segfault: crash
echo 'int main(void) { return *(volatile int *)0; }' > main.c
gcc main.c -o reader; ./reader || exit 1

## shell-killed: killed
python -c 'import os; os.kill(os.getpid(), 9)' || exit 1

## python-child-fails: exception
python -c 'import subprocess; subprocess.run(["false"], check=True)'

## gcc-no-main: compile_error
echo 'int total; ' > a.c; echo 'int total = 1; int main(void) {}' > b.c
gcc -fno-common a.c b.c

## urllib-too-many-requests: rate_limit
refuse 429 "python -c 'import sys, urllib.request; urllib.request.urlopen(sys.argv[1])'"

## openai-server-error: network
refuse 500 "python -c 'import sys, openai
openai.OpenAI(base_url=sys.argv[1], api_key=\"none\", max_retries=0).models.list()'"

## swerex-not-started: sandbox_unavailable
python -c 'from swerex.deployment.local import LocalDeployment; LocalDeployment().runtime'

## script-own-check: test_failure
echo "total: $N"; [ "$N" = 0 ] || { echo 'FAIL: the total is not 0'; exit 1; }
