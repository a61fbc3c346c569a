import html
import json
import time
import unicodedata
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.schema import MAX_ERROR_LENGTH
from dirthara_messaging.text import describe, indented_json, printable, redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amqp://shop:hunter2@mq:5672", "amqp://mq:5672"),
        ("amqp://shop:my hunter2@mq/ failed", "amqp://mq/ failed"),
        ("http://shop:80 refused ops@example.test", "http://shop:80 refused ops@example.test"),
        ("redis://:p@ss@cache/0 failed", "redis://cache/*** failed"),
        ("POST https://hooks.example/T0/hunter2?sig=hunter2", "POST https://hooks.example/***"),
        ("'https://example.test?token=hunter2'", "'https://example.test/***'"),
        ("Max retries exceeded with url: /hook/hunter2 (Caused", "Max retries exceeded with url: /*** (Caused"),
        ("see https://example.test/.", "see https://example.test/."),
        ("https://api.example/a?id='7'&token=hunter2 failed", "https://api.example/*** failed"),
        ("url 'https://api.example/a b/hunter2' failed", "url 'https://api.example/***' failed"),
        (r'{"url":"https:\/\/api.example\/hunter2","code":7}', r'{"url":"https:\/\/api.example/***","code":7}'),
        ("next=https%3A%2F%2Fapi.example%2Fhunter2", "next=https%3A%2F%2Fapi.example/***"),
        ("(http://[::1]:80/hunter2), http://[::1]", "(http://[::1]:80/***), http://[::1]"),
        ("https://api.example?to=a@hunter2", "https://api.example/***"),
        ("postgres://shop:hunter2/x@db/shop", "postgres://***"),
        ("postgres://shop:2222/x@db", "postgres://***"),
        ("postgres://shop:x@hunter2#x@db", "postgres://***"),
        ("jdbc:sqlserver://db;password=hunter2", "jdbc:sqlserver://db/***"),
        ("Invalid URL 'hooks.example/T0/hunter2': No scheme", "Invalid URL 'hooks.example/***': No scheme"),
        ("control characters. '/hunter2?q=a b&token=hunter2'", "control characters. '/*** b&***'"),
        ("POST /hook/hunter2 HTTP/1.1", "POST /*** HTTP/1.1"),
        ("no scheme in shop:hunter2@db:5432", "no scheme in ***@db:5432"),
        (repr(urlsplit("https://api.example/hunter2")), "SplitResult(scheme='https', ***'')"),
    ],
)
def test_a_url_keeps_only_its_scheme_and_host(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        '  File "/srv/app.v2/lib/python3.11/site-packages/shop/views.py", line 3, in pay',
        r'  File "C:\\shop\\views.py", line 3, in <module>',
        'Key (email)=(ann@shop.example) already exists. {"email":"ann@shop.example"}',
        "SELECT a FROM t WHERE b=? AND c = ? at 12:30:01; is it? x=1 & y=2",
        "total = order.net / order.count // 2",
        "Expected application/json from shop.example:443",
    ],
)
def test_text_without_a_url_stays(text):
    assert redact(text) == text


SPELLINGS = [
    str,
    repr,
    json.dumps,
    html.escape,
    lambda url: json.dumps({"url": url, "code": 7}, separators=(",", ":")).replace("/", "\\/"),
    lambda url: json.dumps(url).replace("/", "\\u002F").replace("&", "\\u0026"),
    lambda url: html.escape(url).replace("/", "&#x2F;"),
    lambda url: quote(url, safe=""),
    lambda url: f"for url '{url}'.",
    lambda url: f'<a href="{url}">',
]
_noise = st.text("a7'\"<>()[]{},;:=&%+*|\\é", max_size=4)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.sampled_from(["https://u:N@h.example", "HTTP://h.example/N", "x+y://[::1]:1/a?b=N", "https://h.example#N"]),
    _noise,
    _noise,
    st.lists(st.sampled_from(SPELLINGS), min_size=1, max_size=2),
)
def test_no_spelling_of_a_url_shows_its_secret(template, before, after, spellings):
    text = template.replace("N", f"{before}hunter2{after}")
    for spell in spellings:
        text = spell(text)
    assert "hunter2" not in redact(f"It failed: {text} (twice)")


@pytest.mark.parametrize(
    "piece", ["a", "\\", "a.", "a:", "'/", "'a:// ", '"a://', "://@", "?a", "%25", "=a.b", "ABC /", "'"]
)
def test_a_huge_text_is_redacted_in_good_time(piece):
    started = time.process_time()
    for start in ("", "'https://"):
        redact(start + piece * (100_000 // len(piece)) + "x")
    assert time.process_time() - started < 5


@pytest.mark.parametrize("spell", [*SPELLINGS[:3], SPELLINGS[4], SPELLINGS[7]])
def test_a_known_secret_is_blanked_when_it_is_escaped_or_holds_another(spell):
    assert "hunter2" not in redact(spell("abcd/é\\+hunter2"), ["abcd", "abcd/é\\+hunter2"])


def test_known_secrets_are_blanked_wherever_they_stand():
    assert "hunter2" not in describe(RuntimeError("bad key hunter2"), ["hunter2"])


def is_harmful(char):
    overrides = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or unicodedata.bidirectional(char) in overrides


@pytest.mark.parametrize(
    "text",
    [
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
        "👩\u200d👩\u200d👧 ❤\ufe0f\u200d🔥",
        "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
        "山田\u3000太郎",
    ],
    ids=["Persian", "joined emoji", "the flag of Wales", "Japanese"],
)
@pytest.mark.parametrize("escaped", [False, True])
def test_ordinary_writing_in_a_payload_stays_readable(text, escaped):
    assert printable(indented_json(json.dumps(text, ensure_ascii=escaped))) == f'"{text}"'


def test_an_invisible_character_that_joins_nothing_is_shown():
    assert printable("\u200da\u200cb\U000e0067") == "\\u200da\\u200cb\\U000e0067"


@pytest.mark.parametrize("before", ["a", "\u0645", "🏴"])
def test_no_control_or_override_character_is_let_through(before):
    text = "".join(before + char for char in map(chr, range(0x10000)) if is_harmful(char))
    assert printable(text).isprintable()
    assert printable(indented_json(json.dumps(text))).isprintable()


def test_control_characters_become_escapes():
    assert printable("a\x1b[2J\n\u202eé") == "a\\x1b[2J\\n\\u202eé"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(), max_size=50), st.sampled_from([1, 2_000]))
def test_any_error_text_is_storable_and_capped(text, repeats):
    described = describe(ValueError(text * repeats))
    assert described.startswith("ValueError")
    assert len(described) <= MAX_ERROR_LENGTH
    assert not any(map(is_harmful, described.replace("\n", "")))


def test_the_summary_of_a_syntax_error_names_it():
    assert describe(SyntaxError("bad", ("f.py", 1, 1, "x y"))).startswith("SyntaxError: bad")
