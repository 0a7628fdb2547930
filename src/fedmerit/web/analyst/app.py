"""`fedmerit ui`: putting the app together, and serving it."""

import signal
import threading
import webbrowser
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout
from flask import Flask

from fedmerit.core.errors import InputError, quoted
from fedmerit.fairness import report as fairness_wording
from fedmerit.models import wording as model_wording
from fedmerit.payouts import wording as reward_wording
from fedmerit.runs.harmful import results as harmful
from fedmerit.runs.report import overview, wording
from fedmerit.runs.study import titles
from fedmerit.web.analyst import (
    account_pages,
    fields,
    forms,
    links,
    model_pages,
    payment_pages,
    real_sites,
    result_pages,
    run_pages,
    setup_pages,
)
from fedmerit.web.analyst.drafts import amount_key
from fedmerit.web.analyst.studies import Workspace
from fedmerit.web.serving import Guard, Say, bind, make_server, new_app


def make_app(workspace: Workspace, guard: Guard, most_megabytes: int) -> Flask:
    app = new_app(guard, most_megabytes)
    app.config["WORKSPACE"] = workspace
    for module in (setup_pages, run_pages, result_pages, model_pages, payment_pages, account_pages):
        app.register_blueprint(module.pages)
    app.register_blueprint(run_pages.home)
    app.jinja_env.filters.update(worded=links.worded)
    app.jinja_env.globals.update(
        workspace=workspace,
        fields=fields,
        forms=forms,
        field_address=links.field_address,
        amount_key=amount_key,
        titles=titles,
        overview=overview,
        left_out_sentence=harmful.sentence,
        wording=wording,
        model_wording=model_wording,
        reward_wording=reward_wording,
        fairness_wording=fairness_wording,
    )
    return app


def serve(
    folder: Path, kit: Path | None, port: int, most_megabytes: int, opens: bool, say: Say
) -> None:
    folder, kit = folder.resolve(), kit and kit.resolve()
    if kit is not None:
        real_sites.members(kit)
    with bind(port, "--port") as listening, _only_user(folder):
        guard = Guard(listening.getsockname()[1])
        server = make_server(make_app(Workspace(folder, kit), guard, most_megabytes), listening)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        say(f"Open this address in a browser on this machine: {guard.address}")
        say(f"Studies are kept in {folder}. Stop with Ctrl-C; a run that has begun goes on.")
        if opens:
            address = guard.single_use_address()
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        server.run()  # It returns on an interrupt.
    say("Stopped.")


def _only_user(folder: Path) -> AbstractContextManager[object]:
    where, lock = quoted(str(folder), 300), FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return lock.acquire()
    except Timeout:
        raise InputError(
            f"The app is already open on {where}. Use that one, or name another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot use {where}: {error.strerror}. Name another folder.") from None
