"""Build the Go modules under `go/`. They need Go 1.26.5 or later."""

from pathlib import Path

from tests.peers.cache import cached, run_build_step

_MODULES = Path(__file__).parent / "go"


def go_program(name: str) -> Path:
    """The binary of the module `go/<name>`: its own `main.go`, or else its one tool dependency."""
    module = _MODULES / name
    package = "." if (module / "main.go").exists() else "tool"

    def build(folder: Path) -> None:
        flags = ["-mod=readonly", "-buildvcs=false", "-trimpath", "-ldflags=-s -w"]
        run_build_step(
            name,
            ["go", "build", *flags, "-o", folder / name, package],
            cwd=module,
            env={"CGO_ENABLED": "0", "GOWORK": "off"},  # No C compiler is needed.
        )

    sources = sorted(path for path in module.iterdir() if path.suffix in {".go", ".mod", ".sum"})
    return cached(name, (path.read_bytes() for path in sources), build) / name
