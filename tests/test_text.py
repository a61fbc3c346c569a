import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.schema import MAX_ERROR_LENGTH
from dirthara_messaging.text import describe, printable, redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amqp://shop:hunter2@mq:5672", "amqp://mq:5672"),
        ("redis://:p@ss@cache/0 failed", "redis://cache/*** failed"),
        ("POST https://hooks.example/T0/hunter2?sig=hunter2", "POST https://hooks.example/***"),
        ("'https://example.test?token=hunter2'", "'https://example.test/***'"),
        ("Max retries exceeded with url: /hook/hunter2 (Caused", "Max retries exceeded with url: /*** (Caused"),
        ("see https://example.test/.", "see https://example.test/."),
    ],
)
def test_a_url_keeps_only_its_scheme_and_host(text, expected):
    assert redact(text) == expected


def test_known_secrets_are_blanked_wherever_they_stand():
    assert "hunter2" not in describe(RuntimeError("bad key hunter2"), ["hunter2"])


def test_control_characters_become_escapes():
    assert printable("a\x1b[2J\n\u202eé") == "a\\x1b[2J\\n\\u202eé"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(), max_size=50), st.sampled_from([1, 2_000]))
def test_any_error_text_is_storable_and_capped(text, repeats):
    described = describe(ValueError(text * repeats))
    assert described.startswith("ValueError")
    assert len(described) <= MAX_ERROR_LENGTH
    assert described.replace("\n", "").isprintable()


def test_the_summary_of_a_syntax_error_names_it():
    assert describe(SyntaxError("bad", ("f.py", 1, 1, "x y"))).startswith("SyntaxError: bad")
