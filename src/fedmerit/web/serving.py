"""What both apps share: the frame of a page, its errors, and a server on loopback.

Only a browser on this machine that was given the token may use the pages.
"""

import io
import logging
import secrets
import socket
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote

import waitress
from flask import Flask, jsonify, make_response, redirect, render_template, request, send_file
from jinja2 import ChoiceLoader, PackageLoader, PrefixLoader, StrictUndefined
from waitress import wasyncore
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from fedmerit.core.errors import FedmeritError, InputError
from fedmerit.core.pages import template_text
from fedmerit.core.registry import load
from fedmerit.core.text import money
from fedmerit.runs.study.titles import worded

LOOPBACK = "127.0.0.1"
# For a page that is one file, such as a report or a statement: it can run and fetch nothing.
INERT = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, browsers would send our own forms with the origin "null".
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


MEGABYTE = 10**6
Say = Callable[[str], None]
_PROBLEMS = {
    404: ("There is no such page", "It may have been deleted, or the address is incomplete."),
    413: ("That is too large", "One upload may hold {limit:,} MB. Add the files one at a time, or "
          "ask for the app to be started with a higher limit."),
    500: ("Something went wrong", "The fault is fedmerit's, and nothing saved earlier is lost. "
          "The window in which it was started has the details."),
}  # fmt: skip


class Guard:
    def __init__(self, port: int) -> None:
        self.port, self.token = port, secrets.token_urlsafe(24)
        # Cookies ignore ports, so two apps on one machine need two names.
        self._cookie = f"fedmerit-{port}"
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in (LOOPBACK, "localhost")}
        self._tickets: set[str] = set()

    @property
    def address(self) -> str:
        return self._address(self.token)

    def single_use_address(self) -> str:
        """For starting a browser, whose arguments the machine's other users can read."""
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return self._address(ticket)

    def protect(self, app: Flask) -> None:
        app.before_request(self._admit)
        app.after_request(_with_headers)

    def _address(self, token: str) -> str:
        return f"http://{LOOPBACK}:{self.port}/?token={token}"

    def _admit(self) -> Response | None:
        # A foreign name that resolves to this machine would make a foreign page our origin.
        if request.headers.get("Host") not in self._hosts or not _is_from_own_page():
            return _refusal(needs_token=False)
        if request.method == "GET" and self._redeem(request.args.get("token", "").strip()):
            # The token leaves the address bar, where it would be seen and bookmarked.
            response = redirect("/" + quote(request.path.lstrip("/")))
            response.set_cookie(self._cookie, self.token, httponly=True, samesite="Lax")
            return response
        if self._is_token(request.cookies.get(self._cookie, "")):
            return None
        return _refusal(needs_token=True)

    def _redeem(self, given: str) -> bool:
        is_ticket = given in self._tickets
        self._tickets.discard(given)
        return is_ticket or self._is_token(given)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self.token.encode())


def _is_from_own_page() -> bool:
    """Another page may link here, since no GET changes anything. It may do nothing else."""
    origin, headers = request.headers.get("Origin"), request.headers
    if origin is not None or request.method not in ("GET", "HEAD"):
        return origin == f"http://{headers['Host']}"
    is_own = headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    return is_own or headers.get("Sec-Fetch-Dest") == "document"


def _refusal(needs_token: bool) -> Response:
    response = make_response(render_template("refused.html", needs_token=needs_token), 403)
    response.headers["Content-Security-Policy"] = INERT
    return response


def _with_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def new_app(guard: Guard, most_megabytes: int = 1) -> Flask:
    app = Flask("fedmerit.web")
    app.config.update(
        MAX_CONTENT_LENGTH=most_megabytes * MEGABYTE,
        MAX_FORM_MEMORY_SIZE=8 * MEGABYTE,
        SECRET_KEY=secrets.token_bytes(32),
        SESSION_COOKIE_NAME=f"fedmerit-{guard.port}-messages",
        SESSION_COOKIE_SAMESITE="Lax",
    )
    app.jinja_options = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(count="{:,}".format, when=_when, money=money, worded=worded)
    app.jinja_env.globals.update(load=load)
    # The library's own templates go by their path in the package.
    assert app.jinja_loader is not None
    shared = PrefixLoader({"fedmerit": PackageLoader("fedmerit", ".")})
    app.jinja_loader = ChoiceLoader([app.jinja_loader, shared])
    guard.protect(app)

    @app.get("/report.css")
    def report_style() -> Response:
        style = template_text("fedmerit/core/report.css").encode()
        return Response(style, mimetype="text/css")

    @app.errorhandler(FedmeritError)
    def explained(error: FedmeritError) -> tuple[str | Response, int]:
        if request.accept_mimetypes.best == "application/json":
            return jsonify(note=worded(error).striptags()), 409
        return render_template("problem.html", title="That cannot be done", detail=str(error)), 409

    @app.errorhandler(HTTPException)
    def failed(error: HTTPException) -> tuple[str, int]:
        code = error.code or 500
        title, detail = _PROBLEMS.get(code, (error.name, "Go back, reload the page and try again."))
        detail = detail.format(limit=most_megabytes)
        return render_template("problem.html", title=title, detail=detail), code

    return app


def bind(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {error.strerror}. Give another {option}."
        ) from None


def make_server(
    app: Flask, listening: socket.socket, channels: dict[int, Any] | None = None
) -> Any:
    # It would warn whenever a request waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    # Just over the limit, the app explains itself. Far over it, the server stores nothing.
    most = 2 * app.config["MAX_CONTENT_LENGTH"]
    return waitress.create_server(
        app,
        map=channels,
        sockets=[listening],
        threads=6,
        ident="fedmerit",
        max_request_body_size=most,
    )


@contextmanager
def in_background(app: Flask, listening: socket.socket) -> Iterator[None]:
    channels: dict[int, Any] = {}
    server = make_server(app, listening, channels)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown()
        # Only the server's own thread may close what it polls, and it may do so before it is woken.
        with suppress(OSError):
            server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
        thread.join()


def document(content: bytes, name: str, download: bool) -> Response:
    """A file that this app did not render, and which therefore gets no rights in it."""
    response = send_file(io.BytesIO(content), download_name=name, as_attachment=download)
    response.headers["Content-Security-Policy"] = f"{INERT}; sandbox"
    response.headers["Cache-Control"] = "no-store"
    return response


def archive(files: Mapping[str, bytes], name: str) -> Response:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as opened:
        for own, content in files.items():
            opened.writestr(own, content)
    return document(packed.getvalue(), name, download=True)


def _when(moment: datetime | str) -> str:
    local = (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone()
    return f"{local.day} {local:%b %Y, %H:%M}"
