"""The secrets that can be known by their shape."""

from __future__ import annotations

import functools
import re
from typing import Final, NamedTuple


class Format(NamedTuple):
    """`pattern` is tried where one of the `clues` starts, and its group is the secret.

    The clues may stand in any case. A pattern that can fail after reading far needs a last
    alternative with no group, which passes over that text. Otherwise it would be read again from
    each clue in it.
    """

    clues: tuple[str, ...]
    pattern: str


@functools.cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    """Most streams never show a pattern's clue, and so never pay for this."""
    return re.compile(pattern.encode())


# For a prefix that also ends ordinary words, as "sk-" ends "task-". `\n` may be spelled out.
_START: Final = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_ALNUM: Final = "[A-Za-z0-9]"
_HEX: Final = "[0-9a-f]"
_DOTTED: Final = r"(?:\.[\w-]+)*"
_BASE64: Final = r"[A-Za-z0-9+/]"
# Tells a token from a long name such as `re_match_with_many_flags`.
_MIXED: Final = r"(?=[\w-]{0,40}?(?:\d[A-Za-z]+\d|[a-z][A-Z]{2}|[A-Z][a-z][A-Z]))"
CREDENTIAL: Final = r"[\w.~+/=-]"
QUOTE: Final = r"""\\?["']"""
IS: Final = r"""\\?["']? ?[:=,] ?b?\\?["']?"""
# From a flag to its value: in a command line, or in a list of arguments as Python or JSON shows it.
NEXT_ARGUMENT: Final = rf"{QUOTE}, ?b?{QUOTE}"
# It does not begin like a variable or a template, and ends where its quotes or its field do.
VALUE: Final = r"""[^\s"'`\\$<{(\[*%=-][^\s"'`\\]"""

# What stands where a password would: a variable, a template, a mask, a type, or a word of prose.
PLACEHOLDER: Final = (
    r"(?:(?i:(?:your|the)?[_-]?pass(?:word|phrase)?|your[_-][a-z_-]+|x{3,}|none|null|nil|undefined"
    r"|true|false|yes|off|str|string|bytes|bool|boolean|int|any|text|required|optional|missing"
    r"|invalid|incorrect|unset|empty|hidden|masked|redacted|options?|flag|arguments?|directive"
    r"|setting|parameters?|and|are|for|not|the|with|when"
    r"|to|is|or|if|must|can|will|requires|instead|await|object)"
    r"""(?=[.,:;]{0,3}(?![^\s"'`\\)\]]|\\[^nrtux\s"'`]))"""
    r"|\\?\$(?:[{(]|(?:[A-Z_\d]{1,80}|[A-Za-z_:]{1,80})(?![\w!@#%^*$]))|\\<[\w-]{1,40}\\>"
    r"|[<{(\[][A-Za-z_{(%| .}]|%[srv(]|%\w+%|\*\*\*|\.\.\.|\xe2\x80[\xa2\xa6])"
)


def _token(prefixes: str, rest: str) -> Format:
    clues = tuple(prefixes.split())
    either = "|".join(clue.replace(".", r"\.") for clue in clues)
    # A short prefix must start a word.
    start = _START if any(len(clue) < 5 and not clue.startswith("gh") for clue in clues) else ""
    return Format(clues, rf"{start}((?:{either})(?:{rest}))")


TOKENS: Final = (
    # Anthropic, OpenAI, and those that copy its form, as OpenRouter, DeepSeek and Langfuse do
    _token("sk-", rf"(?:ant|proj)-[\w-]{{16,}}|[\w-]{{32,}}|{_ALNUM}{{20,}}"),
    _token("ghp_ gho_ ghu_ ghs_ ghr_", rf"\d+_eyJ[\w-]+{_DOTTED}|{_ALNUM}{{20}}\w*"),  # GitHub
    _token("github_pat_", r"\w{22,}"),
    _token(  # GitLab
        "glpat- glrt- glrtr- gldt- glcbt- glptt- gloas- glft- glimt- glagent- glsoat- glffct-",
        rf"[\w-]{{20,}}{_DOTTED}",
    ),
    _token("AKIA ASIA", r"[A-Z0-9]{16}\b"),  # AWS
    _token("ABSK", rf"{_BASE64}{{60,}}=*"),  # Bedrock
    _token("bedrock-api-key-", rf"{_BASE64}{{40,}}=*"),
    _token("AIza", r"[\w-]{35,}"),  # Google
    _token("AQ.A", r"[\w-]{35,}"),
    _token("ya29. GOCSPX-", rf"[\w-]{{20,}}{_DOTTED}"),
    _token("xapp-", r"[A-Za-z0-9-]{10,}"),  # Slack
    Format(("xox",), r"(xox(?:e\.xox)?[abcdeoprs]-[A-Za-z0-9-]{10,})"),
    Format(("hooks.slack.com/",), r"hooks\.slack\.com/(?:services|workflows)/([\w/]{20,})"),
    Format(("/api/webhooks/",), r"/api/webhooks/\d{15,22}/([\w-]{40,})"),  # Discord
    _token("sk_live_ sk_test_ rk_live_ rk_test_ whsec_", rf"{_ALNUM}{{16,}}"),  # Stripe
    # Hugging Face, Groq, xAI, npm, Perplexity, Replicate, Cerebras, E2B, Daytona, Supabase
    _token("hf_ gsk_ xai- npm_ pplx- r8_ csk- e2b_ dtn_ sbp_", rf"{_ALNUM}{{30,}}"),
    # NVIDIA, Tavily, Pinecone, LangSmith, Together, Weights & Biases, Supabase, Tailscale
    _token(
        "nvapi- tvly- pcsk_ lsv2_ tgp_v1_ wandb_v1_ sb_secret_ tskey-", rf"{_MIXED}[\w-]{{24,}}"
    ),
    # Grafana, Sentry, Atlassian, 1Password
    _token("glc_ glsa_ sntrys_ sntryu_ ATATT3 ops_eyJ", rf"{_MIXED}[\w+/=-]{{32,}}"),
    _token("dapi", rf"{_HEX}{{32}}(?:-\d)?"),  # Databricks
    _token("shpat_ shpss_ lin_api_", rf"{_ALNUM}{{32,}}"),  # Shopify, Linear
    _token("pypi-Ag", r"[\w-]{30,}"),
    _token("dckr_pat_ dckr_oat_ dop_v1_ doo_v1_", r"[\w-]{20,}"),  # Docker, DigitalOcean
    _token("hvs. hvb. hvr.", r"[\w-]{24,}"),  # Vault
    Format(("SG.",), r"(SG\.[\w-]{20,}\.[\w-]{20,})"),  # SendGrid
    _token("AGE-SECRET-KEY-", r"[A-Z0-9]{40,}"),
    Format(  # JWT
        ("eyJ",), rf"(eyJ[\w-]{{8,}}\.(?:[\w-]*\.[\w-]+{_DOTTED}|eyJ[\w-]+))|eyJ[\w-]*"
    ),
)

# Secrets of any shape, known by the syntax before them. For names, see `named_values`.
LABELLED: Final = (
    Format(
        ("://",),
        r"""://[^\s/:@"'<>]*:(?!x-oauth-basic@)"""
        r"(?!\d+\?[^\s/=]*=)"  # not a port, and a query that holds an address
        r"""([^\s/"<>{$%*][^\s/"<>]*|[$%*][^\s/"<>{(*]{3,})@"""
        rf"|://({_MIXED}[\w-]{{20,200}})(?::|:x-oauth-basic)?@",  # a token in the user's place
    ),
    Format(  # SQL
        ("identified by ",),
        rf"(?i:identified by )(?:'|\\?\"(?=[^\"]{{8}}))(?!{PLACEHOLDER})({VALUE}{{2,}})",
    ),
    Format(
        ("uthorization",),
        rf"(?i:uthorization{IS}(?:bearer|basic|token) {{1,4}})({CREDENTIAL}{{6,}})",
    ),
    # Without the header's name it must not be a word: "bearer authentication".
    Format(
        ("bearer ",),
        rf"(?i:bearer) ({CREDENTIAL}{{20,}}|[\w.-]{{7,}}\d{CREDENTIAL}*"
        rf"|[\w.-]*\d{CREDENTIAL}{{7,}})",
    ),
    Format(  # curl's user:password
        ("-u ", "-u'", '-u"', "-u\\", "--user"),
        rf"""(?<=[ "'])(?:-u|--user)(?: (?:{QUOTE})?|{NEXT_ARGUMENT})"""
        # Not Docker's user and group.
        rf"(?!\d+:|([\w-]{{1,7}}):(?:\1|\d{{1,5}}|root|nogroup|users)(?![^\s\"']))"
        rf"[\w.@-]+:(?!:|{PLACEHOLDER})({VALUE}{{2,}})",
    ),
)
