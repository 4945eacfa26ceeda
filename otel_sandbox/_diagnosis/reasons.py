"""The reasons for a failure, and the one table of what tools and providers print for each.

Every row decides at least one of the failures recorded from real tools in `benchmarks/failures`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern

UNKNOWN: Final = "unknown"
ORIGINS: Final[Mapping[str, str]] = {
    **dict.fromkeys(("out_of_memory", "disk_full", "process_limit", "file_limit"), "environment"),
    **dict.fromkeys(("cpu_limit", "network", "denied"), "environment"),
    **dict.fromkeys(("command_not_found", "missing_module"), "environment"),
    **dict.fromkeys(("sandbox_unavailable", "rate_limit"), "environment"),
    **dict.fromkeys(("syntax_error", "compile_error", "test_failure"), "workload"),
    **dict.fromkeys(("exception", "crash"), "workload"),
    **dict.fromkeys(("timeout", "killed", "missing_file", UNKNOWN), UNKNOWN),
}


def check_reason(reason: object) -> None:
    if reason is not None and not (isinstance(reason, str) and reason in ORIGINS):
        raise ValueError(f"reason must be one of {', '.join(ORIGINS)}; not {reason!r}")


class Rule(NamedTuple):
    """`pattern` is sought in a line, and with a line end in it also looks into the next."""

    reason: str
    pattern: str
    yields: bool = False  # It is often the effect of an earlier line, which then wins.


# What container engines and sandbox providers say when they cannot serve. A group holds a name that
# differs from task to task. Fingerprints leave it out, so that one outage is one group.
_ENGINE: Final = r"\b(?:docker|podman|nerdctl)(?:-compose)?"
_GONE: Final = (
    # Docker, Compose and podman
    r"No such (?:container|exec instance)|no container with name or ID|no container found for"
    r"|[Cc]ontainer (\S+) is (?:not running|paused|restarting)|service (\"\S+\") is not running"
    r"|exec sessions on running containers|container state improper"
    r"|(?i:cannot connect to (?:the docker daemon|podman)|connect to the docker (?:API|daemon))"
    r"|error during connect: |Error while fetching server API version"
    # containerd, runc and gVisor
    r"|cannot exec in a (?:stopped|paused)|container (?:does not exist|not running)"
    r"|no running task found|ttrpc: closed|cannot execute in container"
    r"|OCI runtime exec failed(?!.*(?:executable file not found|exec: \\?\"))"
    # Kubernetes, and Apptainer
    r"|pods (\\?\"\S+\") not found|container not found \(|container in a completed pod"
    r"|upgrade connection: pod does not exist|The node was low on resource"
    r"|[Pp]od (\S+ )?was evicted|no instance found with name"
    r"|Pod ('\S+') has been replaced|in pod ('\S+') has restarted \d|connection lost during exec"
    # E2B, Modal, Daytona, SWE-ReX and Inspect
    r"|\b[Ss]andbox ((?:with [\w ]{2,20} )?['\"]?[\w.-]+['\"]? )?(?:(?:was |is )?not found"
    r"|is (?:probably )?not (?:running|started)|is unavailable|was (?:killed|terminated)"
    r"|has (?:been (?:terminated|destroyed)|expired)|(?:has )?already (?:finished|shut down))"
    r"|likely due to sandbox timeout|Is the Sandbox started\?|Container process (?:terminated|not )"
    r"|\bSandbox(?:NotFound|NotRunning|Unreachable|Unavailable|Terminated)(?:Error|Exception)\b"
    r"|modal\.exception\.SandboxTimeoutError|\bDeploymentNotStartedError\b"
)
_CANNOT_START: Final = (
    # The image
    r"No such image|pull access denied for|manifest (?:unknown|for (\S+) not found)"
    r"|no matching manifest for|image not known|failed to (?:pull and unpack|resolve reference)"
    r"|\b(?:ImagePullBackOff|ErrImagePull|CrashLoopBackOff|CreateContainer(?:Config)?Error)\b"
    r"|failed to solve: |The command ('.*') returned a non-zero code"
    r"|[Ii]mage build for (\S+) failed"
    r"|docker\.errors\.(?:BuildError|ImageNotFound)|\b(?:ImageBuild|DockerPull)Error\b"
    r"|e2b\.exceptions\.(?:Build|Template)|is not present in the Docker image store"
    # The container
    r"|OCI runtime (?:create|start) failed(?!.*executable file not found)"
    r"|failed to create (?:shim task|pod sandbox)(?!.*executable file not found)"
    r"|dependency failed to start|non-overlapping IPv4 address pool|pools have been fully subnetted"
    r"|^(?:docker: )?Error response from daemon: (?!.*executable file not found)(?=Conflict|failed)"
    r"|^bwrap: (?!execvp)|FATAL: +(?:container creation failed|could not open image|While making im"
    r"|Unable to handle \S+ uri)|Failed to create user namespace"
    r"|(?i:failed to (?:create|start|build) (?:the |a )?(?:sandbox|docker|container)"
    r"|docker[ -]compose command failed)|[Ss]andbox (\S+ )?(?:failed to start|was not scheduled)"
    r"|Runtime did not start within|No services started|sandbox environments require"
    r"|\b(?:DeploymentStartup|EnvironmentStartTimeout|SandboxBuildFailed)Error\b"
    # A harness's own call of the engine, as `subprocess` words its failure
    rf"|Command '\['(\S*/)?{_ENGINE}', (?:'compose', (.*))?'(?:build|buildx|up|pull|create|start"
    r"|run', '-d)'"
)
GONE: Final = LazyPattern(_GONE)
# How a client's output starts where it could not hand its command over.
REFUSAL: Final = LazyPattern(
    r"(?i)cannot connect to (?:the docker daemon|podman)|error during connect: "
    r"|(?:failed|permission denied while trying) to connect to the docker"
    r"|error (?:response from daemon|from server)\b"
)
SANDBOX_UNAVAILABLE: Final = LazyPattern(f"{_GONE}|{_CANNOT_START}")
# The types that a provider's client raises for itself. None of them carries a command's output.
PROVIDER_ERROR: Final = LazyPattern(
    r"(?:^|\.)(?:\w*(?:Sandbox|Daytona|Deployment|Docker|Pod|K8s)\w*(?:Error|Exception)"
    r"|TimeoutException|NotFound(?:Error|Exception)?|A(?:PIError|piException))$"
    r"|^modal\.exception\.(?:Conflict|Invalid)Error$"
)

_RATE_LIMIT: Final = (
    r"RateLimit(?:Exceeded)?(?:Error|Exception)\b|\bThrottlingException\b|\btoomanyrequests\b"
    r"|\b429:? (?:Client Error: )?Too Many Requests|\bRESOURCE_EXHAUSTED\b|ResourceExhausted: 429"
    r"|(?:HTTP(?: [Ee]rror)?|Error code:|API Error:|returned error:|status(?: code)?:?) 429\b"
    r"|\bcode E429\b|\b(?:rate_limit_(?:error|exceeded)|insufficient_quota)\b"
    r"|(?i:\b(?:rate|usage) limit (?:reached|exceeded)|exceeded your current quota"
    r"|credit balance is too low|insufficient credits)"
)
# A 500 from any other server is as likely the workload's own bug.
_MODEL_OUTAGE: Final = (
    r"\b(?:Error code|API Error): (?:5\d\d\b|Connection error)|\boverloaded_error\b"
    r"|(?<!werkzeug\.exceptions\.)\b(?:InternalServer|ServiceUnavailable|BadGateway|Overloaded"
    r"|APITimeout|RemoteProtocol)Error(?::|$|>)|\blitellm\.(?:exceptions\.)?(?:Timeout|APIError)\b"
    r"|\bhttp(?:x|core)\d?\.(?:Read|Write|Proxy)Error\b|genai\.errors\.ServerError"
    r"|\b5\d\d\b.* url:? '?\S+/(?:completions|messages|responses|generate)\b"
)

_TESTS_FAILED: Final = LazyPattern(
    r"\b[1-9]\d* failed\b.*(?: passed| in [\d.]+ ?s)|\d passed\b.* [1-9]\d* failed"
    r"|^FAILED \S*(?:::|\.py|test)|^[1-9]\d* failed$"
    r"|^ERROR \S+::|\bFAILED \((?:failures|errors)="
    r"|\bTests:? +[1-9]\d* failed|^\s*[1-9]\d* failing$"
    r"|--- FAIL: |^FAIL\s+\S+\s+[\d.]+s$|test result: FAILED|^[#\u2139] fail [1-9]|\d FAILED TEST"
    r"|Tests run: .*(?:Failures|Errors): [1-9]|tests? completed, [1-9]|There were failing tests"
    r"|\b[1-9]\d* tests? failed|\d (?:examples?|assertions), [1-9]\d* failures?|^Result: FAIL"
    r"|^Failed! +- Failed:|^FAILURES!|\*\*\*Test Failed\*\*\*"
    r"|tests finished: .*[1-9]\d* (?:failed|exceptions)"
)
UNCAUGHT: Final = Rule(
    "exception",
    r"^\s*panic: |panicked at|Exception in thread|\bUncaught\b|Unhandled (?:exception|Promise)"
    r"|:\d+:in .*\([\w:]+\)$| at \S+ line \d+\.$|^(?:Uncaught )?Error(?: \[\w+\])?: .*\n\s+at "
    r"|: (?:unbound variable|parameter (?:null or )?not set)$",  # bash exits with 127 for these
)
# The first row that fits a line is its rule, so the more specific come first.
RULES: Final = (
    Rule("crash", r"Assertion [`'].* failed"),  # whatever the condition names
    Rule(
        "out_of_memory",
        r"\bMemoryError\b|OutOfMemoryError|std::bad_alloc|Cannot allocate memory|\bENOMEM\b"
        r"|(?i:\bout of memory\b)|memory allocation of \d+ bytes failed|memory exhausted"
        r"|cannot allocate (?:memory|\d+ bytes)|can't allocate memory|Allowed memory size of"
        r"|last reason: OOMKilled",
    ),
    Rule(
        "file_limit", r"(?i:too many open files|file too large|File size limit exc)|\bE[MN]FILE\b"
    ),
    Rule("disk_full", r"(?i:no space left on device|disk quota exceeded|disk is full)|\bENOSPC\b"),
    Rule(
        "process_limit",
        r"(?i:\b(?:v?fork|spawn|clone|thread)\w*\b.*(?:resource temporarily unavailable|\bEAGAIN))"
        r"|(?i:can(?:no|')t fork)|can't start new thread|unable to create (?:new )?native thread"
        r"|failed to create new OS thread|pthread_create failed",
    ),
    Rule("cpu_limit", r"CPU time limit exceeded"),
    Rule("rate_limit", _RATE_LIMIT),
    Rule("sandbox_unavailable", SANDBOX_UNAVAILABLE.pattern),
    Rule("network", _MODEL_OUTAGE),
    Rule(
        "network",
        r"(?i:connection (?:refused|reset|timed out)|network is unreachable|no route to host"
        r"|could(?: not|n't) (?:resolve (?:host|proxy)|connect to)|failed to connect to"
        r"|unable to (?:resolve host|connect to)|temporary failure (?:in name|resolving)"
        r"|name or service not known|no such host|dial tcp|TLS handshake timeout"
        r"|certificate verify failed|SSL certificate problem|Max retries exceeded with url"
        r"|50[234]:? (?:Server Error: )?(?:Bad Gateway|Service Unavailable|Gateway Time))"
        r"|\bE(?:CONN(?:REFUSED|RESET)|NOTFOUND|AI_AGAIN|(?:NET|HOST)UNREACH)\b|connect ETIMEDOUT"
        r"|\b(?:UnknownHost|Connect|NoRouteToHost)Exception|returned error: 50[234]"
        r"|\b(?:\w*Connect(?:ion|or)?Error|ConnectTimeout\w*|RemoteDisconnected|gaierror)\b"
        r"|Empty reply from server|socket hang up|Connect call failed"
        r"|\bConnection(?:Refused|Reset|Aborted)Error\b",
    ),
    Rule(
        "denied",
        r"(?i:permission denied|operation not permitted|read-only file system|are you root\?)"
        r"|\bE(?:ACCES|PERM|ROFS)\b|\bPermissionError\b|AccessDenied|Bad system call"
        r"|\b40[13]:? (?:Client Error: )?(?:Forbidden|Unauthorized)"
        r"|(?:HTTP|returned error:|Error code:|API Error:) 40[13]\b|(?i:invalid (?:x-)?api.key)"
        r"|\b(?:openai|anthropic|litellm)\.(?:exceptions\.)?AuthenticationError",
    ),
    # A relative or absolute path names a file of the project's, not something to install.
    Rule(
        "missing_file",
        r"Cannot find module '[./]|fatal error: .*(?:file|directory).*\n.*include \""
        r"|require_relative': cannot load such file",
    ),
    Rule(
        "missing_module",
        r"ModuleNotFoundError|No module named|Cannot find (?:module"
        r"|package) '|cannot load such file"
        r"|no required module provides|cannot find module providing|is not in (?:std|GOROOT)"
        r"|ClassNotFoundException|NoClassDefFoundError|Can't locate \S+ in @INC|cannot find -l"
        r"|cannot open shared object file|fatal error: .*(?:No such file|file not found)"
        r"|version `\w+_[\d.]+' not found"
        r"|there is no package called|no matching package named",
    ),
    Rule(
        "missing_module",
        r"No matching distribution found|Unable to locate package|\bcode E(?:404|TARGET)\b"
        r"|Could not (?:resolve dependencies|find artifact)",
        yields=True,
    ),
    Rule(
        "command_not_found",
        r"command not found|\S: \d+: .*: not found$"
        r"|^\S*sh: .*: not found$|executable file not found"
        r"|^(?:\S*/)?(?:g?make(?:\[\d+\])?|env|xargs|nohup): [^\s:]+: No such file|bad interpreter"
        r"|failed to run command .*No such file|required file not found|\bspawn(?:Sync)? \S+ ENOENT"
        r"|Cannot run program .*error=2|is not a git command|no such (?:sub)?command",
    ),
    Rule(
        "missing_file",
        r"(?i:no such file or directory)|FileNotFound(?:Error|Exception)|NoSuchFileException"
        r"|\bENOENT\b|No rule to make target|no makefile found|file or directory not found"
        r"|: (?:cannot open|can't cd to) \S+(?:: No such file)?$|Unable to access jarfile",
    ),
    Rule(
        "syntax_error",
        r"\b(?:Syntax|Indentation|Tab)Error\b(?!.*JSON)|(?i:\bsyntax error\b)|Parse error: "
        r"|unexpected EOF while looking for|\*\*\* missing separator"
        r"|^sed: -e expression #|^[ef]?grep: (?:Unmatched|Invalid (?:reg|prec))|regex parse error",
    ),
    Rule(
        "crash",
        r"Fatal Python error|^fatal (?:runtime )?error: |\wSanitizer: |terminate called"
        r"|\[signal SIG|stack smashing detected|double free|^free\(\): "
        r"|has overflowed its stack|A fatal error has been detected by the Java",
    ),
    Rule(
        "crash",
        r"Segmentation fault|\bBus error|Illegal instruction"
        r"|Floating point exception|\d Aborted\b|^Aborted(?:$| \()"
        r"|\bSIG(?:SEGV|ABRT|BUS|ILL|FPE)\b|signal: (?:segmentation fault|aborted)",
        yields=True,
    ),
    Rule(
        "timeout",
        r"\bTimeout(?:Error|Exception|Expired)\b|\bReadTimeout|context deadline exceeded"
        r"|(?i:\btimed out\b)",
    ),
    Rule(
        "killed",
        r"^Killed$|\d Killed\b|^Terminated$|\b(?:KeyboardInterrupt|CancelledError)\b"
        r"|signal: killed|\bSIG(?:KILL|TERM)\b",
    ),
    Rule(
        "compile_error",
        r"could not compile|aborting due to|ld returned \d|linker command failed|Compilation fail"
        r"|COMPILATION ERROR|\[build failed\]|\d errors? generated|^Found \d+ errors?",
        yields=True,
    ),
    # The child's own words come before its parent's complaint.
    Rule("exception", r"CalledProcessError|Error: Command failed.*\n", yields=True),
    # A script's own check.
    Rule(
        "test_failure", r"^\W{0,3}(?:FAIL(?:ED|URE)?[:\]]|FAIL$|(?i:tests? failed\b))", yields=True
    ),
    UNCAUGHT,
)
_PATTERNS: Final = tuple(LazyPattern(f"(?m){rule.pattern}") for rule in RULES)
# These types mean a mistake in the program, whatever their message quotes.
BUG: Final = LazyPattern(
    r"(?:[\w$]+\.)*(?:(?:Assertion|Attribute|Index|Key|Name|Type|Value|Reference|Range|UnboundLocal"
    r"|ZeroDivision|Recursion|NotImplemented)Error|(?:NullPointer|IllegalArgument|NumberFormat"
    r"|ClassCast|Arithmetic|\w*IndexOutOfBounds)Exception)\b(?!: fetch failed)"
    r"|ImportError: cannot import name |ModuleNotFoundError: .* is not a package$"
)
# Ruby names the type last.
RUBY_BUG: Final = LazyPattern(
    r":\d+:in .*\((?:NoMethod|Name|Argument|Type|Key|Index|Frozen|ZeroDivision)Error\)$"
)
# What an assertion compared is data, whatever error it names.
_COMPARED: Final = LazyPattern(r"\s*(?:left|right|[Ee]xpected|[Aa]ctual|Received) *:")


def tests_failed(line: str) -> bool:
    return bool(_TESTS_FAILED.search(line))


@functools.lru_cache(maxsize=256)
def rule_for(line: str, following: str = "") -> Rule | None:
    if _COMPARED.match(line):
        return None
    for rule, pattern in zip(RULES, _PATTERNS, strict=True):
        found = pattern.search(f"{line}\n{following}" if r"\n" in rule.pattern else line)
        if found and found.start() < len(line):
            return rule
    return None
