"""What container engines, sandbox providers and model APIs say when they cannot serve.

In a sandbox's wording, a group holds a name that differs from task to task. Fingerprints leave it
out, so that one outage is one group.
"""

from __future__ import annotations

from typing import Final

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern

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

RATE_LIMIT: Final = (
    r"\b\w*RateLimit(?:Exceeded)?(?:Error|Exception)\b|\bThrottlingException\b|\btoomanyrequests\b"
    r"|\b429:? (?:Client Error: )?Too Many Requests|\bRESOURCE_EXHAUSTED\b|ResourceExhausted: 429"
    r"|(?:HTTP(?: [Ee]rror)?|Error code:|API Error:|returned error:|status(?: code)?:?) 429\b"
    r"|\bcode E429\b|\b(?:rate_limit_(?:error|exceeded)|insufficient_quota)\b"
    r"|(?i:\b(?:rate|usage) limit (?:reached|exceeded)|exceeded your current quota"
    r"|credit balance is too low|insufficient credits)"
)
# A 500 from any other server is as likely the workload's own bug.
MODEL_OUTAGE: Final = (
    r"\b(?:Error code|API Error): (?:5\d\d\b|Connection error)|\boverloaded_error\b"
    r"|(?<!werkzeug\.exceptions\.)\b(?:InternalServer|ServiceUnavailable|BadGateway|Overloaded"
    r"|APITimeout|RemoteProtocol)Error(?::|$|>)|\blitellm\.(?:exceptions\.)?(?:Timeout|APIError)\b"
    r"|\bhttp(?:x|core)\d?\.(?:Read|Write|Proxy)Error\b|genai\.errors\.ServerError"
    r"|\b5\d\d\b.* url:? '?\S+/(?:completions|messages|responses|generate)\b"
)
