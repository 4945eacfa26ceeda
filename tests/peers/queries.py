"""Ask a peer's HTTP API."""

import urllib.error
import urllib.request

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url: str) -> str:
    """The body of the answer, or nothing for a 404, which is how peers say "not yet"."""
    try:
        with _DIRECT.open(url, timeout=60) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            if error.code == 404:
                return ""
            raise RuntimeError(f"{url} answered {error.code}: {error.read()!r}") from None
