"""Does benchmark_server agree with NVIDIA's aiperf on a real server, and can it send as fast?

Give the path of aiperf's program. Both get the same prompts, on 127.0.0.1.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
from harness import Targets

import greenprof as gp

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers import chat_server, serving

MODEL, TOKENS, SECONDS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 8, 2
PROMPTS = [f"Write a long story about the number {number}." for number in range(10, 60)]
# Each figure of ours, and aiperf's name, statistic and unit for it.
FIGURES = {
    "tokens_per_s": ("output_token_throughput", "avg", 1),
    "first_token_s": ("time_to_first_token", "p50", 1e-3),
    "inter_token_s": ("inter_token_latency", "p50", 1e-3),
    "requests_per_s": ("request_throughput", "avg", 1),
}


def ours(url, **load):
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    options = {"model": MODEL, "max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}

    def send(prompt):
        return client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)

    return gp.benchmark_server(send, PROMPTS, seconds=SECONDS, **load).table.iloc[0]


def theirs(url, concurrency):
    with tempfile.TemporaryDirectory() as folder:
        lines = [json.dumps({"text": prompt}) for prompt in PROMPTS]
        Path(folder, "prompts.jsonl").write_text("\n".join(lines))
        command = f"""profile --model {MODEL} --url {url} --endpoint-type chat --streaming --concurrency {concurrency}
            --benchmark-duration {SECONDS} --warmup-request-count {concurrency} --input-file prompts.jsonl
            --custom-dataset-type single_turn --extra-inputs max_tokens:{TOKENS} --use-server-token-count
            --artifact-dir out --ui-type none --no-gpu-telemetry --no-server-metrics"""
        subprocess.run(
            [Path(sys.argv[1]).absolute(), *command.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        found = json.loads(Path(folder, "out", "profile_export_aiperf.json").read_text())
    return {tag: found[name][statistic] * unit for tag, (name, statistic, unit) in FIGURES.items()}


targets = Targets()
os.environ["OMP_NUM_THREADS"] = "1"  # the server leaves a core to the client, or a heavier client would slow it down
command = Path(sys.executable).with_name("transformers"), "serve", MODEL, "--dtype", "float32", "--host", "127.0.0.1"
with serving(*command, "--log-level", "error", "--port", ready="/health") as (url, _):
    rounds = [(ours(url, concurrency=1), theirs(url, 1)) for _ in range(ROUNDS)]
for tag in list(FIGURES)[:3]:
    print(tag, [(round(float(mine[tag]), 4), round(peer[tag], 4)) for mine, peer in rounds])
    ratio = statistics.median(mine[tag] / peer[tag] for mine, peer in rounds)
    targets.at_most(f"difference from aiperf in {tag}", abs(ratio - 1), 0.05)
with chat_server() as (url, _):  # it only sleeps, so the client is the limit
    mine, peer = ours(url, concurrency=64).requests_per_s, theirs(url, 64)["requests_per_s"]
targets.at_least(f"requests a second over aiperf's ({mine:.0f} and {peer:.0f})", mine / peer, 1)
targets.exit()
