"""The official clients' streams, and the servers that a profile finds behind them."""

import os
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

import greenprof as gp
from greenprof.energy.estimate import cpu_estimate
from greenprof.results.records.notes import Failures
from greenprof.system.servers import Servers
from tests.support.servers import chat_server, get, serving

MESSAGES = [{"role": "user", "content": "Hello"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def url():
    with chat_server() as (address, _):
        yield address


def asking(library, client, url, **options):
    module = pytest.importorskip(library)
    if library == "ollama":
        made = getattr(module, client)(host=url)
        return lambda: made.chat("m", MESSAGES, stream=True)
    made = getattr(module, client)(base_url=url, api_key="none")
    return lambda: made.chat.completions.create(model="m", messages=MESSAGES, **(options or WITH_USAGE))


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openai.OpenAI", "openai.AsyncOpenAI", "ollama.Client", "ollama.AsyncClient"])
def test_a_stream_has_the_servers_count_and_its_first_content(url, client):
    ask = asking(*client.split("."), url)
    result = gp.benchmark(ask, iterations=2, warmup=0)
    assert result.tokens == 15 and result.first_token_s >= 0.1 and "chunks" not in " ".join(result.notes)
    loaded = gp.benchmark_server(lambda _: ask(), [0], concurrency=2, seconds=0.3)
    assert set(loaded.requests.tokens) == {15} and loaded.table.server_cpu_s.notna().all()


@pytest.mark.slow
def test_without_a_count_they_are_chunks_and_answers_compare_by_their_text(url):
    counted, uncounted = asking("openai", "OpenAI", url), asking("openai", "OpenAI", url, stream=True)
    comparison = gp.compare({"counted": counted, "uncounted": uncounted}, iterations=2, warmup=0)
    assert comparison.table.output_check["uncounted"] == "same" and comparison.results["uncounted"].tokens == 5
    assert "these are chunks" in " ".join(comparison.results["uncounted"].notes)


def test_a_local_servers_time_is_counted_apart_and_in_the_estimate(url):
    with gp.profile() as run:
        get(f"{url}/burn")
    assert run.server_cpu_s == pytest.approx(0.5, abs=0.1) and run.cpu_s < 0.25
    assert f"on port {url.rpartition(':')[2]}" in " ".join(run.notes) and "idle" not in str(run).split("Wall time")[0]
    assert run.energy_estimate_j == pytest.approx(cpu_estimate(run.cpu_s + 0.5, run.wall_s).energy_j.value, rel=0.15)
    assert "send" not in vars(socket.socket)


@pytest.mark.parametrize(("other", "percents", "share"), [(None, (60, 0), 1), ("kernel", (60, 20), 0.75)])
def test_a_local_server_gets_its_share_of_the_gpus_energy(nvml, other, percents, share):
    with chat_server() as (address, server):
        nvml.add(200, percent=80, process=server.pid, second_process=os.getpid() if other else 0, percents=percents)
        with gp.profile() as run:
            get(f"{address}/burn")
            time.sleep(1.5)  # so that the card's counter ticks many times
        loaded = gp.benchmark_server(lambda _: get(f"{address}/burn"), [0], concurrency=1, seconds=1)
    assert run.energy_j > 0 and run.server_energy_j == pytest.approx(share * run.energy_j)
    assert run.process_energy_j == pytest.approx((1 - share) * run.energy_j)
    assert "gpu_shared" not in {note.code for note in [*run.records.note_details, *loaded.records.note_details]}


def test_a_hidden_server_is_named_by_its_port(url, monkeypatch):
    listed = psutil.net_connections
    monkeypatch.setattr("greenprof.system.servers._Ports._known", {})
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [one._replace(pid=None) for one in listed(kind)])
    with gp.profile() as run:
        get(f"{url}/burn")
    assert run.server_cpu_s is None and "was idle" not in str(run)
    assert f"port {url.rpartition(':')[2]}, whose process is hidden" in " ".join(run.notes)


def test_talking_to_itself_is_no_server():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        gp.profile() as run,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as accepted,
    ):
        accepted.sendall(b"a")
        client.sendall(b"b")
    assert run.server_cpu_s is None and "server" not in " ".join(run.notes)


def test_a_remote_servers_energy_is_said_to_be_missing():
    servers = Servers(Failures())
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        servers.is_sending(client, "192.0.2.1", 443)  # nothing is sent there
    assert [note.code for note in servers.notes()] == ["remote_server"]


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_real_server():
    model, program = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(sys.executable).with_name("transformers")
    with serving(program, "serve", model, "--dtype", "float32", "--host", "127.0.0.1", "--port", ready="/health") as (
        url,
        _,
    ):
        client = pytest.importorskip("openai").OpenAI(base_url=f"{url}/v1", api_key="none")

        def send(topic):
            messages = [{"role": "user", "content": f"Write a long story about {topic}."}]
            return client.chat.completions.create(model=model, messages=messages, max_tokens=6, **WITH_USAGE)

        result = gp.benchmark_server(send, ["a fox", "the sea"], concurrency=1, seconds=1)
    row = result.table.iloc[0]
    assert set(result.requests.tokens) == {6} and row.first_token_s < row.median_s and row.server_cpu_s > 0.1
