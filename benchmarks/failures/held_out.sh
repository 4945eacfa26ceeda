# Failures that were written only after the rules were fixed. The format is that of tuning.sh.

## mocha: test_failure
mkdir test; echo 'it("parses dates", () => require("assert").strictEqual(1, 2)); it("works", () => {})' > test/a.js
mocha

## node-test-runner: test_failure
echo 'require("node:test")("reads config", () => require("fs").readFileSync("absent.json"))' > a.test.js
node --test

## pytest-in-make: missing_module
printf 'def test_import():\n    import absent_extra\n' > test_extra.py
printf 'check:\n\tpython -m pytest --tb=native\n' > Makefile
make check

## go-test-panic: test_failure
go mod init store 2>/dev/null
printf 'package store\nimport "testing"\nfunc TestPut(t *testing.T) { var m map[int]int; m[1] = 1 }\n' > a_test.go
go test ./...

## minitest: test_failure
ruby -e 'require "minitest/autorun"; class T < Minitest::Test; def test_sum; assert_equal 4, 3; end; end'

## ctest: test_failure
printf 'cmake_minimum_required(VERSION 3.10)\nproject(a NONE)\nenable_testing()\nadd_test(smoke false)\n' > CMakeLists.txt
cmake . > /dev/null; ctest

## template-error: compile_error
printf '#include <algorithm>\n#include <list>\nint main() { std::list<int> l; std::sort(l.begin(), l.end()); }\n' > sort.cc
g++ -c sort.cc

## javac: compile_error
echo 'class Stock { void f() { int n = 1 } }' > Stock.java
javac Stock.java

## rust-borrow: compile_error
echo 'fn main() { let a = String::new(); let b = a; println!("{a}{b}"); }' > main.rs
rustc main.rs

## go-unused: compile_error
printf 'package main\nimport "os"\nfunc main() {}\n' > main.go
go build main.go

## tsc-through-npm: compile_error
echo '{"scripts": {"build": "tsc --noEmit a.ts"}}' > package.json; echo 'let a = {b: 1}; a.c' > a.ts
npm run build

## python-indentation: syntax_error
printf 'def f():\nreturn 1\n' > helper.py
python -c 'import helper'

## php-parse: syntax_error
echo '<?php echo 1 echo 2;' > a.php
php a.php

## perl-syntax: syntax_error
perl -e 'my $x = ; print $x'

## ruby-nil: exception
printf 'def total(cart)\n  cart.sum\nend\ntotal(nil)\n' > cart.rb
ruby cart.rb

## php-uncaught: exception
echo '<?php function share($n) { return intdiv(1, $n); } share(0);' > a.php
php a.php

## python-recursion: exception
printf 'def walk(n):\n    return walk(n + 1)\nwalk(0)\n' > job.py
python job.py

## python-task-group: exception
cat > job.py <<EOF
import asyncio
async def fetch(): raise LookupError("no such order")
async def main():
    async with asyncio.TaskGroup() as group: group.create_task(fetch())
asyncio.run(main())
EOF
python job.py

## python-bug-after-retries: exception
cat > job.py <<EOF
import logging, socket
class QuotaSpent(Exception): pass
for _ in range($N):
    try: socket.create_connection(("127.0.0.1", $PORT))
    except OSError: logging.exception("no cache; going on without it")
raise QuotaSpent("the plan has no seats left")
EOF
python job.py

## node-rejection: exception
node -e 'async function save() { throw new Error("the order has no lines") }; save()'

## node-json: exception
node -e 'JSON.parse("{oops")'

## go-nil: crash
printf 'package main\ntype T struct{ n int }\nfunc main() { var t *T; println(t.n) }\n' > main.go
go build main.go && ./main

## c-double-free: crash
printf '#include <stdlib.h>\nint main(void) { void *p = malloc(8); free(p); free(p); }\n' > main.c
gcc -w main.c; exec ./a.out

## rust-stack-overflow: crash
echo '#[allow(unconditional_recursion)] fn f(n: u64) -> u64 { f(n + 1) + 1 } fn main() { f(0); }' > main.rs
rustc main.rs; ./main; exit $?

## node-heap: out_of_memory
exec node --max-old-space-size=24 -e 'const a = []; for (;;) a.push({n: a.length})'

## tar-full: disk_full
head -c 300000 /dev/zero > data; mkdir small
unshare -m sh -c 'mount -t tmpfs -o size=64k none small && tar cf small/data.tar data'

## cp-full: disk_full
head -c 300000 /dev/zero > data; mkdir small
unshare -m sh -c 'mount -t tmpfs -o size=64k none small && cp data small/'

## sh-fork: process_limit
as_nobody prlimit --nproc=1 sh -c 'ls | wc'

## node-descriptors: file_limit
ulimit -n 64; node -e 'for (;;) require("fs").openSync("/dev/null")'

## git-clone: network
git clone http://127.0.0.1:$PORT/shop.git

## node-fetch: network
node -e "fetch('http://127.0.0.1:$PORT')"

## python-dns: network
unshare -n python -c 'import socket; socket.getaddrinfo("db.example", 80)'

## mkdir-denied: denied
as_nobody mkdir /opt/shop

## env-interpreter: command_not_found
printf '#!/usr/bin/env absent-lang\n' > job; chmod +x job
./job

## python-spawn: command_not_found
python -c 'import subprocess; subprocess.run(["absent-converter", "a"])'

## shared-library: missing_module
echo 'int f(void) { return 0; }' > f.c; echo 'int f(void); int main(void) { return f(); }' > m.c
gcc -shared f.c -o libshop.so; gcc m.c -L. -lshop; rm libshop.so; ./a.out

## ruby-gem: missing_module
ruby -e 'require "absent_gem"'

## npm-no-package: missing_file
npm test

## asyncio-timeout: timeout
python -c 'import asyncio; asyncio.run(asyncio.wait_for(asyncio.sleep(9), 0.05))'

## argparse-usage: unknown
python -m json.tool --colour
