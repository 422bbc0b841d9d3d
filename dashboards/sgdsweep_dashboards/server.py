"""Serve the dashboard."""

import hashlib
import logging
import re
import secrets
import socket
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import panel as pn
from bokeh.events import ConnectionLost
from bokeh.models import CustomJS
from bokeh.server.auth_provider import AuthProvider
from tornado.web import HTTPError

from sgdsweep.errors import InputError
from sgdsweep.results.labels import parse_settings
from sgdsweep.store.metadata import resolve_store_path
from sgdsweep.store.store import Store
from sgdsweep_dashboards.app import Dashboard

_REFRESH_MILLISECONDS = 2000
_CONNECTION_LOST_SCRIPT = """document.body.insertAdjacentHTML("beforeend", `<div style="inset:0;
  position:fixed; z-index:9999; background:#fffe; display:grid; place-items:center;
  font:18px sans-serif">
  The connection to the dashboard is lost. Start it again, and reload this page.</div>`)"""
# Back and Forward change the address, from which the page is then rebuilt.
_HISTORY_SCRIPT = "<script>window.addEventListener('popstate', () => location.reload())</script>"


class _TokenAuthProvider(AuthProvider):
    """Requires the token in every request for a page or a websocket.

    The token is given once in the URL, and is then kept in a cookie.
    """

    def __init__(self, token: str, proxy: str | None) -> None:
        self._token, self._proxy = token, urlsplit(proxy or "")
        # Browsers share cookies among ports, so each server names its cookie differently.
        self._cookie_name = f"sgdsweep-{hashlib.sha256(token.encode()).hexdigest()[:8]}"
        super().__init__()

    @property
    def get_user_async(self) -> Any:
        async def authenticate(handler: Any) -> str:
            # A page on another port of this host would be sent with the cookie too.
            origin = urlsplit(handler.request.headers.get("Origin", "")).netloc
            token = handler.get_argument("token", None) or handler.get_cookie(self._cookie_name, "")
            is_valid = secrets.compare_digest(token.encode(), self._token.encode())
            if not is_valid or origin not in ("", handler.request.host, self._proxy.netloc):
                raise HTTPError(403, reason="Use the address that sgdsweep dashboard printed")
            scope = {"path": self._proxy.path.rstrip("/") or "/", "samesite": "Strict"}
            handler.set_cookie(self._cookie_name, token, httponly=True, **scope)
            return "owner"

        return authenticate

    @property
    def login_url(self) -> str:
        return "/"


def serve(paths: list[Path], address: str, port: int, proxy: str | None = None) -> None:
    """Serve the stores at `paths` until Ctrl-C. `proxy` is the URL that the browser uses."""
    if proxy and not re.fullmatch(r"https?://[^/?#;\s]+(/[^?#;\s]*)?", proxy):
        raise InputError(f"--proxy {proxy}: give the whole address, as https://HOST/proxy/{port}/")
    resolved = list(map(resolve_store_path, paths))
    for path in resolved:
        Store(path)  # raises InputError unless it is a store
    stores = {path.name: path for path in resolved}
    if len(stores) < len(paths):
        stores = dict(zip(map(str, paths), resolved, strict=True))

    def build_page() -> Any:
        query = parse_qsl(urlencode(pn.state.session_args, doseq=True), keep_blank_values=True)
        dashboard = Dashboard(stores, parse_settings(pair for pair in query if pair[0] != "token"))
        pn.state.add_periodic_callback(dashboard.refresh, _REFRESH_MILLISECONDS)
        document: Any = pn.state.curdoc
        document.js_on_event(ConnectionLost, CustomJS(code=_CONNECTION_LOST_SCRIPT))
        main = [dashboard.page, pn.pane.HTML(_HISTORY_SCRIPT, height=0)]
        viewport = "width=device-width, initial-scale=1"
        return pn.template.BootstrapTemplate(
            title="sgdsweep",
            main=main,
            busy_indicator=None,
            header_background="#17364f",
            meta_viewport=viewport,
        )

    token = secrets.token_urlsafe(24)
    logging.getLogger("bokeh.server.util").setLevel(logging.ERROR)  # it warns of origin '*'
    try:
        server: Any = pn.serve(
            build_page,
            address=address,
            port=port,
            title="sgdsweep",
            show=False,
            start=False,
            verbose=False,
            sign_sessions=True,
            secret_key=secrets.token_urlsafe(32),
            auth_provider=_TokenAuthProvider(token, proxy),
            websocket_origin="*",  # the auth provider checks the origin
        )
    except OSError as error:
        reason = f"{error.strerror}; try another --port, or 0 for any"
        raise InputError(f"cannot listen on {address}:{port}: {reason}") from None
    url = proxy.rstrip("/") if proxy else f"http://{_get_url_host(address)}:{server.port}"
    print(f"Serving on {url}/?token={token} until Ctrl-C", flush=True)
    server.start()
    server.io_loop.start()


def _get_url_host(address: str) -> str:
    if address in ("0.0.0.0", "::", ""):
        return socket.gethostname()
    return f"[{address}]" if ":" in address else address
