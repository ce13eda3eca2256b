"""The process behind `greenprof web`: Voilà, set up to end a page's kernel when the page goes."""

import sys
from typing import Any

from traitlets.config import Config
from voila.app import Voila

# For a page that could not say goodbye, as after a crash. A kernel that is connected or busy is never ended.
_ABANDONED_AFTER_S = 120


def _set_xsrf_cookie(request: Any, notebook: Any, cwd: str) -> Any:
    """A closing page asks for its kernel's end, and is refused without this cookie. Reading the token sets it."""
    request.xsrf_token  # noqa: B018
    return notebook


def _configuration(host: str, port: int) -> Config:
    # Voilà's page would fetch icons from elsewhere.
    policy = f"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob: ws://{host}:{port} ws://localhost:{port}"
    config = Config()
    config.Application.log_level = "ERROR"
    config.Voila.ip, config.Voila.port, config.Voila.port_retries = host, port, 0
    config.Voila.tornado_settings = {"headers": {"Content-Security-Policy": policy}}
    config.VoilaConfiguration.prelaunch_hook = _set_xsrf_cookie
    config.MappingKernelManager.cull_idle_timeout = _ABANDONED_AFTER_S
    config.MappingKernelManager.cull_interval = _ABANDONED_AFTER_S // 4
    return config


if __name__ == "__main__":
    host, port, *options = sys.argv[1:]
    Voila.launch_instance(options, config=_configuration(host, int(port)))
