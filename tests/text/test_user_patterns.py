import pytest

from otel_sandbox._text.redact import Redactor
from tests.text.samples import GONE, bodies, redacted, run


# The results are those of RE2 itself, with "@" for a match.
@pytest.mark.parametrize(
    ("pattern", "text", "result"),
    [
        (r"id-\w+", "id-aé id-é", "@é id-é"),
        (r"\bé?x\d\b", "éx1 ax1 x٣", "é@ ax1 x٣"),
        (r"(?i)é[^\W_]+", "ÉaK_b", "@_b"),
        (r"a(?i)b|c", "aB Ab C", "@ Ab @"),
        (r"<.+?>", "<a> <日>", "@ @"),
        (r"(?U)<.+>", "<a> <b>", "@ @"),
        (r"\p{Greek}{2}\PL", "λλ1 λλa", "@ λλa"),
        (r"[[:upper:]][[:^alpha:]]", "A1 Ab", "@ Ab"),
        (r"[[a][]b]", "[] ab", "@ @"),
        (r"[a&&b]x", "&x", "@"),
        (r"\Qa.b\E+", "a.bb axb", "@ axb"),
        (r"x{,2}|y{e<=1}", "x{,2} xx y{e<=1} z", "@ xx @ z"),
        (r"\x{e9}\101\z", "éA éA", "éA @"),
        (r"(?P<a>k)(?<b>\s)v", "k v k\nv", "@ k\nv"),
        (r"(?s)a.b|a[^x]b", "a\nb a-b", "a\nb @"),
        (r"-?(^|;)k=\d", "k=1;k=2 k=3\nk=4", "@ k=3\n@"),
        (r"\bt\w{20,400}\b", "t" + "0" * 300, "@"),
    ],
)
def test_a_pattern_means_what_it_does_in_re2(pattern, text, result):
    assert redacted(text, redact_patterns=(pattern,)) == result.replace("@", GONE)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(a)\1",
        "a(?=b)",
        "(?<!a)b",
        "a++",
        "a{1001}",
        "(a",
        "a)",
        "[a",
        "[b-a]",
        r"\Z",
        r"\p{Nope}",
    ],
)
def test_a_pattern_that_is_not_re2_is_refused(pattern):
    with pytest.raises(ValueError, match="not an RE2 expression"):
        Redactor({}, [pattern])


@pytest.mark.parametrize("pattern", ["(a+)+b", "(a|aa)+$", r"\w+@corp"])
def test_a_line_that_would_take_for_ever_to_rule_out_is_kept(pattern):
    line = "a" * 300_000 + "!"
    found = run(f"x {line[-60:]}\n{line}\n".encode(), redact_patterns=(pattern,))
    kept = "".join(bodies(found))
    assert kept.startswith(f"x {line[-60:]}") and (pattern.endswith("$") or GONE not in kept)


def test_a_line_whose_match_would_take_for_ever_to_place_is_redacted_whole():
    text = ("a" * 80 + "c\nnext\n") * 100
    found = run(text.encode(), redact_patterns=("(a|aa)+b|c",))
    assert bodies(found) == [GONE, "next"] * 100
