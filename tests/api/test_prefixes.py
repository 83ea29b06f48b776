"""What one request has computed, a later one finds."""

import pytest

from onnxmill.engine.runners.paged import PagedRunner


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of the prompt chunks that the engine computes."""
    lengths, forward = [], PagedRunner.forward

    def counted(runner, chunks):
        lengths.extend(len(chunk.tokens) for chunk in chunks if chunk.is_prompt)
        return forward(runner, chunks)

    monkeypatch.setattr(PagedRunner, "forward", counted)
    return lengths


def test_a_prefix_and_an_answer_outlast_their_request(serve, model, prefilled):
    client, document = serve(), list(range(20, 220))
    fields = {"max_tokens": 41, "temperature": 0}
    first = {"prompt": [*document, *[5] * 16], **fields}
    other_question = {"prompt": [*document, 6, 7], **fields}
    [answer] = model.generate(first, ignore_eos=True)
    next_turn = {"prompt": [*first["prompt"], *answer.token_ids, 8, 9], **fields}

    # An answer's last token is never fed back, so the next turn computes it.
    for body, new_tokens in ((first, 216), (other_question, 2), (next_turn, 1 + 2)):
        [expected] = model.generate(body, ignore_eos=True)
        prefilled.clear()
        reply = client.completions.create(model="any", **body, extra_body={"ignore_eos": True})
        assert (reply.choices[0].text, sum(prefilled)) == (expected.text, new_tokens)
