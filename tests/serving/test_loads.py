"""`benchmark_server` on simulated servers, whose queues have formulas."""

import asyncio
import itertools
import random
import selectors
import threading
import time
from types import SimpleNamespace

import pytest

import greenprof as gp
from greenprof.serving import benchmark, loads, sender

SERVICE_S, FIRST_S, TOKENS = 0.1, 0.02, 9


class _SkippingSelector(selectors.SelectSelector):
    """Moves a clock on where a loop would wait, so that times are exact on a busy machine."""

    now = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0.001 if timeout is None else 0)) and timeout:
            self.now += timeout
        return ready


@pytest.fixture
def simulated(monkeypatch):
    """Gives a function that makes a server with so many slots, on a loop whose time is simulated."""
    selector = _SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    for module in (benchmark, loads, sender):
        monkeypatch.setattr(module, "now", loop.time)
    monkeypatch.setattr("greenprof._util.event_loop._kept.loop", loop, raising=False)

    def server(slots, service_s=SERVICE_S):
        free = asyncio.Semaphore(slots)

        async def send(request):
            async with free:
                yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
                await asyncio.sleep(FIRST_S)
                yield {"choices": [{"delta": {"reasoning_content": "a"}}]}
                await asyncio.sleep(service_s - FIRST_S)
                yield {"choices": [{"delta": {"content": "b"}}], "usage": {"completion_tokens": TOKENS}}

        return send

    yield server
    loop.close()


def test_the_search_stops_after_the_knee_with_the_queues_figures(simulated):
    result = gp.benchmark_server(simulated(4), ["a", "b", "c"])
    table = result.table.set_index("concurrency")
    assert list(table.index) == [1, 2, 4, 8] and result.best == {"concurrency": 4}
    assert list(table.requests_per_s) == pytest.approx([10, 20, 40, 40])
    assert list(table.tokens_per_s) == pytest.approx([90, 180, 360, 360])
    assert list(table.median_s) == pytest.approx([0.1, 0.1, 0.1, 0.2])
    assert list(table.first_token_s) == pytest.approx([0.02, 0.02, 0.02, 0.12])
    assert list(table.inter_token_s) == pytest.approx([0.08 / 8] * 4)
    assert list(result.requests.request[:4]) == [1, 2, 0, 1]  # the first was the warm-up
    assert "Throughput stops growing at 4 users, with 360 tokens/s" in str(result)


def test_a_search_keeps_to_its_cap(simulated):
    calls = itertools.count()

    async def send(_):
        await asyncio.sleep(0.01, next(calls))

    result = gp.benchmark_server(send, ["a"])
    assert result.table.concurrency.max() == 128 and next(calls) <= 8 * 400
    assert "still growing" in " ".join(result.notes)


def test_constraints_pick_the_largest_load_that_keeps_them(simulated):
    result = gp.benchmark_server(simulated(2), ["a"], concurrency=[8, 2, 4], constraints=["first_token_s < 150 ms"])
    assert list(result.table.feasible) == [True, True, False] and result.best == {"concurrency": 4}
    assert result.table.calls[0] == pytest.approx(10 * 20, abs=3)  # it went on for its 10 s
    assert list(result.table.goodput_per_s) == pytest.approx([20, 20, 0])
    assert "Up to 4 users keep the first token under 150 ms, at 180 tokens/s" in " ".join(str(result).split())


def test_arrivals_see_the_queue_of_an_m_d_1_server(simulated):
    result = gp.benchmark_server(simulated(1), ["a"], rate=[5, 20], seconds=300, timeout_s=1000)
    # By Pollaczek and Khinchine, the mean wait is the service time × ρ / (2 (1 − ρ)).
    waits_s = result.requests.query("rate == 5").latency_s - SERVICE_S
    assert waits_s.mean() == pytest.approx(SERVICE_S / 2, rel=0.15)
    assert list(result.table.requests_per_s) == pytest.approx([5, 10], rel=0.01)


def test_errors_and_timeouts_are_counted_by_kind_and_left_out(simulated):
    async def send(request):
        await asyncio.sleep({"slow": 9, "bad": 0.001}.get(request, 0.1))
        if request == "bad":
            raise ConnectionError("refused")

    result = gp.benchmark_server(send, ["good", "bad", "slow"], rate=10, seconds=3, timeout_s=1)
    assert result.requests.error.value_counts().to_dict() == {"ConnectionError": 10, "timeout": 10}
    row = result.table.iloc[0]
    assert (row.errors, row.feasible, result.best) == (20, False, None) and row.p99_s == pytest.approx(0.1)


def test_it_saves_loads_compares_and_adds_up(simulated, tmp_path):
    slow, fast = (gp.benchmark_server(simulated(n), ["a"], concurrency=[1, 4], name=f"<b>{n}") for n in (2, 4))
    slow.save(tmp_path / "slow.json")
    again = gp.load(tmp_path / "slow.json")
    assert again.table.equals(slow.table) and again.requests.equals(slow.requests)
    assert gp.compare([again, fast]).table.speedup["<b>4"] == pytest.approx(2)
    assert gp.total([slow, fast]).wall_s > 0 and len(slow.charts) >= 2
    gp.report([slow, fast], tmp_path / "report.html")
    assert "&lt;b&gt;2" in (tmp_path / "report.html").read_text()


def test_a_plain_function_has_its_users_at_once_and_leaves_no_thread():
    threads, before = set(), threading.active_count()
    result = gp.benchmark_server(
        lambda _: (threads.add(threading.get_ident()), time.sleep(0.1)), [0], concurrency=3, seconds=0.2
    )
    assert len(threads) >= 3 and result.table.median_s[0] >= 0.1 and threading.active_count() == before


def test_answers_of_uneven_length_do_not_bend_the_throughput(simulated):
    lengths_s = random.Random(0).choices([0.02, 0.5], k=4000)
    users = gp.benchmark_server(asyncio.sleep, lengths_s, concurrency=400, seconds=0.6)
    assert users.table.requests_per_s[0] == pytest.approx(400 / 0.26, rel=0.15)  # by Little's law
    arrivals = gp.benchmark_server(asyncio.sleep, [0.01, 0.01, 0.01, 1.5], rate=20, seconds=1)
    assert arrivals.table.requests_per_s[0] == pytest.approx(20)


def test_an_error_status_is_an_error_and_empty_chunks_are_no_tokens(simulated):
    async def refused(_):
        return await asyncio.sleep(0.1, SimpleNamespace(status_code=429))

    async def texts(_):
        for text in ("", "a", None):
            yield await asyncio.sleep(0.1, text)

    assert set(gp.benchmark_server(refused, [0], concurrency=1).requests.error) == {"HTTP 429"}
    first = gp.benchmark_server(texts, [0], concurrency=1).requests.iloc[0]
    assert (first.tokens, first.first_token_s) == (1, pytest.approx(0.2))


def test_a_client_that_blocks_says_so():
    async def send(_):
        time.sleep(0.02)

    result = gp.benchmark_server(send, [0], rate=200, seconds=0.2)
    assert result.table.is_client_limited[0] and result.table.p99_s[0] > 0.3
    assert "client could not keep up" in " ".join(result.notes)
    users = gp.benchmark_server(send, [0], concurrency=8, seconds=0.4).table.iloc[0]
    assert users.is_client_limited and users.requests_per_s <= 55


def test_inside_a_running_loop_it_uses_that_loop():
    async def cell():
        loops = set()

        async def send(_):
            loops.add(asyncio.get_running_loop())
            await asyncio.sleep(0.01)

        waiting = asyncio.create_task(asyncio.sleep(0, "ran"))
        result = gp.benchmark_server(send, [0], concurrency=2, seconds=0.1)
        assert gp.benchmark(lambda: send(0), iterations=2).median_s >= 0.009
        assert loops == {asyncio.get_running_loop()} and await waiting == "ran"
        return result

    assert asyncio.run(cell()).table.errors[0] == 0


def test_stop_keeps_what_was_measured(simulated):
    calls = itertools.count()

    async def send(_):
        if next(calls) == 30:
            raise KeyboardInterrupt
        await asyncio.sleep(0.1)

    with pytest.raises(KeyboardInterrupt):
        gp.benchmark_server(send, [0], concurrency=[1, 2, 4], seconds=2, name="stopped")
    kept = gp.runs("stopped")
    assert list(kept.table.concurrency) == [1, 2] and not kept.complete


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"requests": "hello"}, "must be a list"),
        ({"requests": []}, "empty"),
        ({"concurrency": [0]}, "at least 1"),
        ({"concurrency": [1], "rate": [1]}, "not both"),
        ({"rate": [1e9]}, "at most"),
        ({"constraints": ["peak_rss_bytes < 1 GB"]}, "no figure"),
        ({"server": 2**22 + 1}, "process"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_sent(arguments, words):
    with pytest.raises(gp.ArgumentError, match=words):
        gp.benchmark_server(pytest.fail, **{"requests": [0], **arguments})
