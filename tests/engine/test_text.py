from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.engine.tokens.text import GrowingText

letters = st.sampled_from("abé😀")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text(letters), st.lists(st.text(letters, min_size=1, max_size=3), max_size=3), st.data())
def test_what_is_shown_is_never_taken_back_however_the_bytes_are_cut(whole, stops, data):
    text, pending, fed, shown = GrowingText(stops), whole.encode(), b"", ""
    while pending and not text.stopped:
        size = data.draw(st.integers(1, 5))
        text.extend(pending[:size])
        fed, pending = fed + pending[:size], pending[size:]
        assert text.text.startswith(shown)
        shown = text.settled()

    seen = fed.decode(errors="ignore")
    starts = [seen.index(stop) for stop in stops if stop in seen]
    assert text.stopped == any(stop in whole for stop in stops)
    assert text.text == seen[: min(starts, default=None)]


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    text = GrowingText(["END"])
    text.extend(b"the EN")
    assert text.settled() == "the "
    text.extend(b"V")
    assert text.settled() == "the ENV"


def test_a_character_cut_off_by_the_end_is_marked():
    text = GrowingText()
    text.extend("aé".encode()[:2], final=True)
    assert text.text == "a\ufffd"
