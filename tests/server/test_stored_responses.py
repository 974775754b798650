"""Responses that later requests name."""

import pickle

import openai
import pytest

from longstride import RequestError
from longstride.protocols import limits
from longstride.protocols.responses_items import Reference
from longstride.protocols.responses_store import ResponseStore
from tests.server.harness import user

OPTIONS = {"model": "any", "max_output_tokens": 6, "temperature": 0}


def test_a_named_response_gives_what_its_history_would(server, validate):
    create = server.openai.responses.create
    first = create(input="One?", instructions="Not inherited.", **OPTIONS)
    *_, last = create(input="Two?", previous_response_id=first.id, stream=True, **OPTIONS)
    second = last.response
    history = [*user("One?"), *first.output, *user("Two?"), *second.output, *user("Three?")]
    references = [
        item if isinstance(item, dict) else {"type": "item_reference", "id": item.id} for item in history
    ]
    thirds = [
        create(input=history, **OPTIONS),
        create(input=references, **OPTIONS),
        create(input=[{"id": item["id"]} if "id" in item else item for item in references], **OPTIONS),
        create(input="Three?", previous_response_id=second.id, **OPTIONS),
    ]
    assert len({(third.output_text, third.usage.input_tokens) for third in thirds}) == 1
    assert thirds[-1].previous_response_id == second.id
    assert server.openai.responses.retrieve(second.id).output_text == second.output_text
    validate(server.send(f"/v1/responses/{thirds[-1].id}").json, "Response")


def test_only_what_was_stored_under_the_same_salt_is_found(server):
    create = server.openai.responses.create
    salted = create(input="a", extra_body={"cache_salt": "ours"}, **OPTIONS)
    assert create(
        input="b", previous_response_id=salted.id, extra_body={"cache_salt": "ours"}, **OPTIONS
    ).output
    unstored, deleted = create(input="a", store=False, **OPTIONS), create(input="a", **OPTIONS)
    server.openai.responses.delete(deleted.id)
    for response in (salted, unstored, deleted):
        with pytest.raises(openai.BadRequestError, match="previous_response_id is not found"):
            create(input="b", previous_response_id=response.id, **OPTIONS)
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].id is not found"):
            create(input=[{"type": "item_reference", "id": response.output[0].id}], **OPTIONS)
        with pytest.raises(openai.NotFoundError):
            server.openai.responses.retrieve(response.id)


def keep(store, name, size):
    item = {"id": name, "role": "assistant", "content": "a" * size}
    store.keep(None, pickle.dumps([]), {"id": name, "output": [item]})


def test_the_store_is_bounded_and_keeps_what_is_in_use():
    store = ResponseStore(20_000)
    for number in range(100):
        keep(store, str(number), 1000)
        assert len(store.expand(None, "0", [])) == 1
    assert sum(map(len, store._entries.values())) < 20_000
    assert (store.response(None, "1"), bool(store.response(None, "99"))) == (None, True)


def test_a_small_body_cannot_name_a_huge_history():
    store = ResponseStore()
    keep(store, "big", 1 << 20)
    with pytest.raises(RequestError, match=str(limits.HISTORY_BYTES)):
        store.expand(None, None, [Reference(type="item_reference", id="big")] * 10_000)
