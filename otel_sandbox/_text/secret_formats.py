"""The secrets that can be known by their shape."""

from __future__ import annotations

from typing import Final, NamedTuple


class Format(NamedTuple):
    """`pattern` is RE2, and runs only on text that has one of the `clues`.

    So every match must contain a clue. If a group matches, it alone is the secret.
    """

    clues: tuple[str, ...]
    pattern: str
    unless: str = ""  # what fits the pattern and is no secret


# For a prefix that also ends ordinary words, as "sk-" ends "task-". `\n` may be spelled out.
_START: Final = r"(?:\b|_|\\[nrt]|%[0-9A-F]{2})"
_ALNUM: Final = "[A-Za-z0-9]"
_CREDENTIAL: Final = r"[\w.~+/=-]"
_IS: Final = r"""\\?["']? ?[:=,] ?b?\\?["']?"""
_QUOTE: Final = r"""\\?["']"""
# From a flag to its value: in a command line, or in a list of arguments as Python or JSON shows it.
_NEXT_ARGUMENT: Final = rf"{_QUOTE}, ?b?{_QUOTE}"
_SECRET_NAME: Final = (
    r"(?:[Pp]assword|PASSWORD|[Ss]ecret|SECRET|[Tt]oken|TOKEN"
    r"|(?:api|access|secret|private)[_-]key|apiKey|[Aa]pi-Key|(?:API|ACCESS|SECRET|PRIVATE)[_-]KEY)"
)
# It does not begin like a variable or a template, and ends where its quotes or its field do.
_VALUE: Final = r"""[^\s"'`\\$<{(\[*%=-][^\s"'`\\]"""

# The scan is ten times slower with more than 64 clues in all.
TOKENS: Final = (
    # Anthropic, OpenAI and those that copy its form
    Format(("sk-",), rf"{_START}(sk-(?:(?:ant|proj)-[\w-]{{16,}}|[\w-]{{32,}}|{_ALNUM}{{20,}}))"),
    Format(("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), rf"gh[pousr]_{_ALNUM}{{20}}\w*"),  # GitHub
    Format(("github_pat_",), r"github_pat_\w{22,}"),
    Format(("glpat-", "glrt-"), r"gl(?:pat|rt)-[\w-]{20,}(?:\.[\w-]+)*"),  # GitLab
    Format(("AKIA", "ASIA"), rf"{_START}(A[KS]IA[A-Z0-9]{{16}})\b"),  # AWS
    Format(("AIza",), rf"{_START}(AIza[\w-]{{35,}})"),  # Google
    Format(("ya29.", "GOCSPX-"), r"(?:ya29\.|GOCSPX-)[\w-]{20,}(?:\.[\w-]+)*"),
    Format(("xox", "xapp-"), r"(?:xox[abeoprs]|xapp)-[A-Za-z0-9-]{10,}"),  # Slack
    Format(("hooks.slack.com/",), r"hooks\.slack\.com/services/([\w/]{20,})"),
    Format(  # Stripe
        ("sk_live_", "sk_test_", "rk_live_", "rk_test_", "whsec_"),
        rf"{_START}((?:[sr]k_(?:live|test)|whsec)_{_ALNUM}{{16,}})",
    ),
    Format(  # Hugging Face, Groq, xAI, npm
        ("hf_", "gsk_", "xai-", "npm_"), rf"{_START}((?:hf_|gsk_|xai-|npm_){_ALNUM}{{30,}})"
    ),
    Format(("pypi-Ag",), r"pypi-Ag[\w-]{30,}"),
    Format(("dckr_pat_", "dop_v1_"), r"(?:dckr_pat|dop_v1)_[\w-]{20,}"),  # Docker, DigitalOcean
    Format(("hvs.",), rf"{_START}(hvs\.[\w-]{{24,}})"),  # Vault
    Format(("SG.",), r"SG\.[\w-]{20,}\.[\w-]{20,}"),  # SendGrid
    Format(("AGE-SECRET-KEY-",), r"AGE-SECRET-KEY-[A-Z0-9]{40,}"),
    Format(("eyJ",), r"eyJ[\w-]{8,}\.[\w-]*\.[\w-]+(?:\.[\w-]+)*|eyJ[\w-]{8,}\.eyJ[\w-]+"),  # JWT
)

# Secrets of any shape, known by what stands before them.
LABELLED: Final = (
    Format(
        ("://",),
        r"""://[^\s/:@"'<>]*:([^\s/"<>{$%*][^\s/"<>]*|[$%*][^\s/"<>{(*]{3,})@""",
        unless=r"\d+\?.*=.*",  # a port, and a query that holds an address
    ),
    Format(
        ("uthorization", "UTHORIZATION"),
        rf"(?:uthorization|UTHORIZATION){_IS}(?i:bearer|basic|token) {{1,4}}({_CREDENTIAL}{{6,}})",
    ),
    # Without the header's name it must not be a word: "bearer authentication".
    Format(
        ("earer ", "EARER "),
        rf"(?:[Bb]earer|BEARER) ({_CREDENTIAL}{{20,}}|[\w.-]{{7,}}\d{_CREDENTIAL}*"
        rf"|[\w.-]*\d{_CREDENTIAL}{{7,}})",
    ),
    # One pattern for all that a name labels: these clues are common, and each pattern is a pass.
    Format(
        (
            *("assword", "ASSWORD", "ecret", "ECRET", "oken", "OKEN", "Signature="),
            *("_key", "_Key", "_KEY", "-key", "-Key", "-KEY", "apiKey"),
        ),
        "|".join(
            (
                rf"(?:api-key|Api-Key|API-Key|API-KEY){_IS}({_CREDENTIAL}{{16,}})",
                r"[?&][\w-]*(?:token|api_key|password|secret|Signature)=([\w.~+/=%-]{8,})",
                # A child's `env` or `set -x` can show variables that the worker never had.
                r"""(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET|PRIVATE)_KEY)=["']?"""
                r"""([^\s"'$<{(\[*][^\s"'(\[]{7,})(?:[ \t"']|$)""",
                # `CalledProcessError`, `TimeoutExpired` and `set -x` show a command's arguments.
                rf"--[\w-]*{_SECRET_NAME}(?:[= ](?:{_QUOTE})?|{_NEXT_ARGUMENT})({_VALUE}{{7,}})",
                # A printed mapping. A bare "token" is more often a language model's.
                rf"(?:[Pp]assword|[Ss]ecret|_token|[a-z]Token|PASSWORD|SECRET|TOKEN|apiKey"
                rf"|(?i:(?:api|access|secret|private)_key)){_QUOTE}: ?b?{_QUOTE}({_VALUE}{{7,}})",
            )
        ),
        # As in a usage line or a sentence: "--password PASSWORD", "the --token argument".
        unless="(?:[A-Z_]*(?:PASSWORD|SECRET|TOKEN|KEY)|(?:argument|parameter)s?|required)[].,)]*",
    ),
    Format(  # curl's user:password
        ("-u ", "-u'", '-u"', "--user"),
        rf"""[ "'](?:-u|--user)(?: (?:{_QUOTE})?|{_NEXT_ARGUMENT})[\w.@-]+:({_VALUE}{{7,}})""",
    ),
)
