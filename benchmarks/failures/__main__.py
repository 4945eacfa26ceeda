"""Diagnoses the recorded failures and counts what is right: `python -m benchmarks.failures`."""

from benchmarks.failures.score import SETS, load, score

for name in SETS:
    result = score(load(name))
    print(f"{name}: {result.failures - len(result.wrong)} of {result.failures} reasons are right")
    for field in ("wrong", "blames_environment", "unstable", "shared"):
        print(f"  {field}: {'; '.join(getattr(result, field)) or 'none'}")
