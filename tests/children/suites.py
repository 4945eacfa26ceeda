"""What others' test suites give without this package, so that each needs to run only with it.

The results are a shortcut. Where a machine or a release of Python gives others, the suite runs
without the package too, and that run decides. `pytest --store-results` renews them.
"""

import json
import sys
import warnings
from pathlib import Path

FOLDER = Path(__file__).with_name("suite_results")


def _summary(results):
    others = {test: outcome for test, (outcome, _) in results.items() if outcome != "passed"}
    return {"tests": len(results), "not passed": others}


def assert_as_without(config, suite, installed, run_without):
    """Results map each test to its outcome and the reason for it."""
    path = FOLDER / f"{suite}-python{sys.version_info.major}.{sys.version_info.minor}.json"
    is_storing = config.getoption("--store-results")
    if not is_storing and path.exists() and json.loads(path.read_text()) == _summary(installed):
        return
    without = run_without()
    assert without.keys() == installed.keys(), without.keys() ^ installed.keys()
    differences = [
        f"{test}: {without[test]} without, {installed[test]} with"
        for test in without
        if without[test][0] != installed[test][0]
    ]
    assert not differences, "\n".join(differences)
    if is_storing:
        path.write_text(json.dumps(_summary(without), indent=1, sort_keys=True) + "\n")
    else:
        warnings.warn(f"{suite} ran twice, as {path.name} does not fit here", stacklevel=2)
