"""`otel-sandbox doctor`: the settings in force, and why nothing arrives."""

from __future__ import annotations

import argparse
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from otel_sandbox import _settings
from otel_sandbox._console import escaped, size
from otel_sandbox._diagnosis.limits import group_kill_words
from otel_sandbox._journal.runs import default_root
from otel_sandbox._otlp import endpoint
from otel_sandbox._otlp.answers import ExportStatus
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.notices import explain
from otel_sandbox._otlp.protocols import probe
from otel_sandbox._process import snapshots
from otel_sandbox._process.cgroup import Cgroup
from otel_sandbox._process.proc import init_warning
from otel_sandbox._protocol import RELAY_VARIABLE
from otel_sandbox._settings import Settings
from otel_sandbox._worker.integrations import registry

_MASK = "***"


class _Row(NamedTuple):
    name: str
    value: str
    source: str


class _Check(NamedTuple):
    result: Literal["ok", "off", "warn", "FAIL"]
    subject: str
    finding: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Sends no records. Exits with 1 if a check fails."


def main(arguments: argparse.Namespace) -> int:
    mistakes: list[str] = []
    settings = _settings.load(os.environ, warn=mistakes.append)
    root = Path(settings.dir or default_root())
    endpoints = [endpoint.load(signal, os.environ) for signal in endpoint.SIGNALS]
    _print_table("Settings", _setting_rows(settings._replace(dir=str(root)), mistakes))
    for to in endpoints:
        _print_table(to.signal.capitalize(), _endpoint_rows(to))
    print("Checks")
    status = 0
    for check in _checks(settings, mistakes, root, endpoints):
        print(f"  {check.result:<4}  {check.subject}: {escaped(check.finding)}", flush=True)
        status |= check.result == "FAIL"
    return status


def _setting_rows(settings: Settings, mistakes: list[str]) -> Iterator[_Row]:
    for name in _settings.DEFINITIONS:
        variable = _settings.variable(name)
        is_wrong = any(mistake.startswith(f"{variable} ") for mistake in mistakes)
        is_set = os.environ.get(variable, "").strip() and not is_wrong
        value = _settings.show(settings, name)
        if name == "redact_patterns" and value:
            value = f"{len(settings.redact_patterns)} ({_MASK})"  # A pattern may spell a secret.
        yield _Row(name, value, variable if is_set else "")


def _endpoint_rows(to: Endpoint) -> Iterator[_Row]:
    if to.off:
        yield _Row("exporter", "none", to.off)
        return
    path = to.url.path if to.url.netloc else ""
    values = {
        "EXPORTER": "otlp",
        "PROTOCOL": to.protocol,
        "ENDPOINT": to.address + path + (f"?{_MASK}" if to.url.query else ""),
        "HEADERS": ", ".join(f"{name}={_MASK}" for name in to.headers),
        "COMPRESSION": to.compression,
        "TIMEOUT": f"{to.timeout:g}s",
    }
    when_set = {
        "INSECURE": str(not to.tls).lower(),
        "CERTIFICATE": to.certificate,
        "CLIENT_CERTIFICATE": to.client_certificate,
        "CLIENT_KEY": to.client_key if os.path.exists(to.client_key) else _MASK,
        "PROXY": endpoint.origin(to.proxy) if to.proxy else "(invalid)",
    }
    values |= {name: value for name, value in when_set.items() if name in to.sources}
    for name, value in values.items():
        yield _Row(name.lower(), value, to.sources.get(name, ""))


def _print_table(title: str, rows: Iterable[_Row]) -> None:
    print(title)
    for name, value, source in rows:
        print(f"  {name:<19} {escaped(value) or '-':<38} {escaped(source) or 'default'}")
    print()


def _checks(
    settings: Settings, mistakes: list[str], root: Path, endpoints: list[Endpoint]
) -> Iterator[_Check]:
    for mistake in mistakes:
        yield _Check("FAIL", "settings", mistake.removesuffix("; the default is used"))
    known = set(map(_settings.variable, _settings.DEFINITIONS))
    for name in sorted(os.environ.keys() - known):
        if name.startswith(_settings.PREFIX) and (meant := get_close_matches(name, known, 1, 0.9)):
            yield _Check("warn", "settings", f"{name} is not a setting; is {meant[0]} meant?")
    for warning in dict.fromkeys(w for to in endpoints if not to.off for w in to.warnings):
        yield _Check("warn", "settings", warning)
    integrations = registry.entries()
    for mistake in registry.unknown_names(settings.disable, integrations):
        yield _Check("FAIL", "settings", mistake)
    for integration in integrations:
        yield _check_integration(integration, settings)
    if RELAY_VARIABLE not in os.environ and (problem := init_warning()):
        yield _Check("warn", "container", problem)
    yield _check_memory(Cgroup())
    yield _check_stacks()
    yield _check_folder(root)
    yield from map(_check_endpoint, endpoints)


def _check_integration(integration: registry.Entry, settings: Settings) -> _Check:
    subject = f"integration {integration.name}"
    is_disabled = registry.is_disabled(integration, settings)
    if is_disabled and not integration.library:  # Another package's is then not even imported.
        return _Check("off", subject, "disabled")
    try:
        integration = integration.resolved()
    except (Exception, SystemExit) as error:
        return _Check("FAIL", subject, integration.explain(error))
    if is_disabled:
        return _Check("off", subject, f"disabled. Not seen: {integration.unseen}")
    if find_spec(integration.library.partition(".")[0]) is None:
        return _Check("off", subject, "not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What a library says as it is imported is no finding.
        problem = registry.check(integration)
    if problem:
        return _Check("FAIL", subject, problem)
    return _Check("ok", subject, f"fits (tested with {integration.tested_with})")


def _check_memory(cgroup: Cgroup) -> _Check:
    limit = cgroup.memory_limit()
    if cgroup.kills_as_group():
        advice = f"keep {_settings.variable('dir')} on a volume, and replay it after a restart"
        return _Check("warn", "memory", f"{group_kill_words(limit)}, the relay too: {advice}")
    if not cgroup.oom_kills.exists:
        return _Check("off", "memory", "no cgroup counter, so an OOM kill reads as any SIGKILL")
    return _Check(
        "ok", "memory", "OOM kills are counted" + (f" (limit {size(limit)})" if limit else "")
    )


def _check_stacks() -> _Check:
    if not snapshots.has_stack_reader():
        return _Check("off", "stacks", "for Python stacks of a hang, install otel-sandbox[stacks]")
    if snapshots.are_stacks_forbidden():
        finding = "kernel.yama.ptrace_scope hides the Python stacks of a hang: add CAP_SYS_PTRACE"
        return _Check("warn", "stacks", finding)
    return _Check("ok", "stacks", "snapshots of a hang have Python stacks")


def _check_folder(root: Path) -> _Check:
    # The folder is made by the first run, in the nearest one that exists.
    existing = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(bytes(_settings.KIB))
    except OSError as error:
        finding = f"cannot write in {root} ({error.strerror}), so runs go to a temporary folder"
        return _Check("FAIL", "journal", f"{finding}: set {_settings.variable('dir')}")
    return _Check("ok", "journal", f"{root} is writable")


def _check_endpoint(to: Endpoint) -> _Check:
    if to.off:
        return _Check("off", to.signal, f"kept in the journal only ({to.off})")
    result = probe(to)
    if result.status is ExportStatus.ACCEPTED:
        return _Check("ok", to.signal, f"{to.address} takes {to.signal} over {to.protocol}")
    return _Check("FAIL", to.signal, explain(to, result))
