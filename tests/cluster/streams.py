"""Seeded streams, held in the middle while something happens to a cluster."""

from contextlib import closing

from tests.server.harness import CHAT, ROUTES, Reply, Server, body_for, streamed_text, text_of

KEY = {"x-api-key": "sesame"}
ENGINE = ("--drafters", "lookup")


class Keyed(Server):
    def open(self, path, body=None, *, headers=KEY, **options):
        return super().open(path, body, headers=headers, **options)


def seeded(count, max_tokens=150):
    """Requests of every protocol, some of them under a grammar or with logprobs."""
    extras = [
        {"logprobs": True},
        {"frequency_penalty": 1},
        {},
        {"structured_outputs": {"regex": "[a-zé]{200}"}},
    ]
    return [
        (
            ROUTES[n % 4],
            body_for(ROUTES[n % 4], f"{n}?", max_tokens, seed=n, ignore_eos=True, **extras[n % 4]),
        )
        for n in range(count)
    ]


def hold_streams(server, cluster, requests, stack):
    """Returns their responses once each client has had some text, and no answer can end."""
    cluster.hold_answers_at(4)
    stack.callback(cluster.open_gate)
    before = server.metrics()["time_to_first_token_seconds_count"]
    opened = [server.open(route, body | {"stream": True}) for route, body in requests]
    for connection in opened:
        stack.enter_context(closing(connection))
    server.wait_until(sequences_running=len(opened), time_to_first_token_seconds_count=before + len(opened))
    return opened


def check_streams(opened, requests, alone):
    for connection, (route, body) in zip(opened, requests, strict=True):
        reply, expected = Reply.read(connection), alone.post(route, body)
        assert (reply.status, streamed_text(route, reply.chunks)) == (200, text_of(route, expected))
        assert not any("error" in chunk for chunk in reply.chunks)
        if route == CHAT:
            scored = (chunk["choices"][0].get("logprobs") for chunk in reply.chunks)
            tokens = [token for some in scored if some for token in some["content"]]
            assert tokens == expected["choices"][0]["logprobs"]["content"]
