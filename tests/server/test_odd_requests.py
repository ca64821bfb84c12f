"""No value in any field fails the server."""

import json
import random

import pytest

from devtools.odd_requests import FULL_REQUESTS, ODD_VALUES, places, spoiled
from mlx_hyds.chat.messages import from_json
from tests.server.serving import events_in


@pytest.mark.parametrize("path", FULL_REQUESTS)
def test_an_odd_value_in_any_field_is_served_or_refused(served, path):
    draw, full = random.Random(0), FULL_REQUESTS[path]
    served.engine.say("Hi")
    assert served.post(path, full).status_code == 200
    for place in places(full):
        for value in draw.sample(ODD_VALUES, 1):
            body = spoiled({**full, "stream": draw.random() < 0.5}, place, value)
            response = served.post(path, body)
            assert response.status_code in (200, 400), (place, value)
            if response.headers["content-type"] == "text/event-stream":
                assert not any("error" in event for event in events_in(response.text))
            else:
                assert bool(from_json(response.text).get("error")) == (response.status_code == 400)


@pytest.mark.parametrize("path", [*FULL_REQUESTS, "/v1/messages/count_tokens"])
def test_a_body_that_is_no_request_is_refused(served, path):
    for body in (b"", b"{", b"[]", b"null", b"{}", b"\xff", b"[" * 10**5, b"1" * 10**4):
        response = served.http.post(path, content=body)
        assert (response.status_code, bool(response.json()["error"]["message"])) == (400, True)


def test_half_an_emoji_and_a_byte_order_mark_are_served(served):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi \ud83d"}]})
    response = served.http.post("/v1/chat/completions", content=body.encode("utf-8-sig"))
    assert response.json()["choices"][0]["message"]["content"] == "Hello."
