"""Servers for tests, each a process of its own on 127.0.0.1."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request

# It streams 5 chunks of 3 tokens in OpenAI's or Ollama's format, and /burn uses half a second of CPU.
_CHAT = """
import http.server, json, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_): pass

    def do_GET(self):
        until = time.process_time() + 0.5 * (self.path == "/burn")
        while time.process_time() < until: pass
        self.send_response(200); self.send_header("Content-Length", "0"); self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200); self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked"); self.end_headers()
        is_ollama = self.path == "/api/chat"
        def write(text):
            self.wfile.write(b"%x\\r\\n%s\\r\\n" % (len(text), text.encode()))
        def event(choices, **more):
            chunk = dict(id=str(time.time()), object="chat.completion.chunk", created=1, model="m", choices=choices)
            write("data: " + json.dumps(chunk | more) + "\\n\\n")
        def say(text, **more):
            message = {"role": "assistant", "content": text}
            if is_ollama: write(json.dumps({"message": message, "done": bool(more), **more}) + "\\n")
            else: event([{"index": 0, "delta": message}])
        say(""); time.sleep(0.1)
        for _ in range(5):
            say("three more tokens"); time.sleep(0.01)
        if is_ollama: say("", eval_count=15)
        elif "stream_options" in asked: event([], usage=dict(prompt_tokens=9, completion_tokens=15, total_tokens=24))
        write("")

http.server.ThreadingHTTPServer.request_queue_size = 256
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@contextlib.contextmanager
def serving(*command, ready="/", patience_s=180):
    """Starts a command whose last argument is the port, and gives its address and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process, url = subprocess.Popen([*command, str(port)]), f"http://127.0.0.1:{port}"
    try:
        give_up_at = time.monotonic() + patience_s
        while not _answers(url + ready):
            assert process.poll() is None and time.monotonic() < give_up_at, "the server did not start"
            time.sleep(0.1)
        yield url, process
    finally:
        process.kill()
        process.wait()


def chat_server():
    return serving(sys.executable, "-c", _CHAT)


def get(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()


def _answers(url):
    with contextlib.suppress(OSError):
        get(url)
        return True
    return False
