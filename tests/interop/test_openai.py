"""OpenAI's own client, against what Transformers wrote with the small Llama."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from cases import TEXT_MODELS
from serving import serve

RECORDED = json.loads((TEXT_MODELS / "greedy.json").read_text())
CHATS = [case for case in RECORDED if "messages" in case]
GREEDY = {"model": "f32", "temperature": 0}
STOP_TOKEN = 2
KEYS = """
[app]
key = "app-key-0123456789"
models = ["f32", "8da4w"]

[rare]
key = "rare-key-0123456789"
rate = "1/min"
"""


@pytest.fixture(scope="module")
def connect(binary, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(KEYS)
    flags = ["--device", "cpu", "--load", "lazy", "--api-keys", keys]
    with (
        serve(binary, TEXT_MODELS, *flags) as server,
        openai.DefaultHttpxClient(trust_env=False) as direct,
    ):
        yield lambda key: openai.OpenAI(
            base_url=f"http://{server.http_address}/v1",
            api_key=key,
            http_client=direct,
            max_retries=0,
            # Otherwise a reply that lacks a field, or has the wrong type in one, would pass.
            _strict_response_validation=True,
        )


@pytest.fixture
def client(connect):
    return connect("app-key-0123456789")


def expected(case):
    """The text, without half a character at its end, and the finish reason."""
    return case["text"].rstrip("\ufffd"), "stop" if case["stops"] else "length"


def check_usage(usage, case):
    prompt = len(case["prompt_tokens"])
    answer = case["tokens"].index(STOP_TOKEN) + 1 if case["stops"] else 64
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, answer)
    assert usage.total_tokens == prompt + answer


@pytest.mark.parametrize("case", CHATS)
def test_a_chat(client, case):
    reply = client.chat.completions.create(
        messages=case["messages"], max_completion_tokens=64, **GREEDY
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == expected(case)
    assert (choice.message.role, reply.model) == ("assistant", "f32")
    check_usage(reply.usage, case)


@pytest.mark.parametrize("case", CHATS)
def test_a_streamed_chat(client, case):
    *chunks, last = client.chat.completions.create(
        messages=case["messages"],
        max_tokens=64,
        stream=True,
        stream_options={"include_usage": True},
        **GREEDY,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    text = "".join(choice.delta.content or "" for choice in choices)
    assert (text, choices[-1].finish_reason) == expected(case)
    assert len(choices) > 10
    assert choices[0].delta.role == "assistant"
    assert not any(choice.finish_reason for choice in choices[:-1])
    assert {chunk.id for chunk in chunks} == {last.id}
    assert last.choices == []
    check_usage(last.usage, case)


def test_the_clients_own_accumulator_and_its_message_sent_back(client):
    case = CHATS[1]
    with client.chat.completions.stream(messages=case["messages"], **GREEDY) as stream:
        assert stream.get_final_completion().choices[0].message.content == expected(case)[0]

    first = client.chat.completions.create(messages=case["messages"], **GREEDY)
    more = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    messages = [*case["messages"], first.choices[0].message, more]
    second = client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY)
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_completions_at_the_same_time(client):
    def complete(case):
        return client.completions.create(prompt=case["prompt"], max_tokens=64, **GREEDY)

    with ThreadPoolExecutor(8) as threads:
        for case, reply in zip(RECORDED, threads.map(complete, RECORDED), strict=True):
            assert (reply.choices[0].text, reply.choices[0].finish_reason) == expected(case)
            check_usage(reply.usage, case)


def test_a_streamed_completion_with_an_echo_and_a_stop_string(client):
    case, stop = RECORDED[1], "Theait Th"
    # The client's type for a chunk wants a finish reason in each, which OpenAI doesn't send either.
    lax = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    stream = lax.completions.create(
        prompt=case["prompt_tokens"], max_tokens=64, stream=True, echo=True, stop=[stop], **GREEDY
    )
    choices = [chunk.choices[0] for chunk in stream]
    text = "".join(choice.text for choice in choices)
    assert text == case["prompt"] + case["text"][: case["text"].index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_sampling_follows_its_seed_and_its_limits(client):
    def sample(**settings):
        reply = client.completions.create(model="8da4w", prompt="The heron", **settings)
        return reply.choices[0].text

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    greedy = sample(temperature=0)
    assert sample(seed=1) != greedy
    assert sample(seed=1, top_p=0) == sample(seed=1, extra_body={"top_k": 1}) == greedy


def test_the_models_are_those_of_the_key(client):
    assert [model.id for model in client.models.list()] == ["8da4w", "f32"]
    assert client.models.retrieve("f32").id == "f32"
    with pytest.raises(openai.NotFoundError, match=r"the server has: 8da4w, f32\b"):
        client.models.retrieve("masked")


def test_a_parameter_that_is_not_honoured_is_refused_by_name(client):
    asked = {"messages": CHATS[0]["messages"], "max_tokens": 1, **GREEDY}
    client.chat.completions.create(n=1, frequency_penalty=0, presence_penalty=0.0, **asked)
    for name, value in {"n": 2, "presence_penalty": 1, "reasoning_effort": "low"}.items():
        with pytest.raises(openai.BadRequestError, match=name) as refusal:
            client.chat.completions.create(**{name: value}, **asked)
        assert refusal.value.param == name


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"has 400 tokens.* limited to 320") as refusal:
        client.completions.create(prompt="A" * 400, stream=stream, **GREEDY)
    assert refusal.value.code == "context_length_exceeded"


def test_keys_their_models_and_their_rates_hold(connect, client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        connect("no-such-key-0123456789").models.list()
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(openai.PermissionDeniedError):
        client.completions.create(model="masked", prompt="A")

    rare = connect("rare-key-0123456789")
    rare.completions.create(prompt="A", **GREEDY)
    with pytest.raises(openai.RateLimitError):
        rare.completions.create(prompt="A", **GREEDY)
