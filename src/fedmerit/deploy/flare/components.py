"""The two classes that a job may name. Neither takes an argument, so a job configures nothing.

The analyst's process runs the study. `Relay`, on the server, passes its sealed messages on, and
`SiteExecutor` hands them to a site's gateway. A site that is still working says so within seconds,
which is the heartbeat that tells a slow site from a dead one.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from fedmerit.core.errors import FedmeritError
from fedmerit.core.runtime import collect_rarely
from fedmerit.deploy.flare import network, pieces
from fedmerit.deploy.flare.pieces import FINISH, FORWARD, SILENT_SECONDS, Message, Receiver
from fedmerit.deploy.kits.kit import OWN_SETTINGS, Kit
from fedmerit.federation.crypto import SealedChannel

if TYPE_CHECKING:
    from fedmerit.deploy.site.gateway import Gateway

# A job ends by itself when its analyst has been silent for this long.
_ABANDONED_SECONDS = 900


class Relay(Controller):
    def __init__(self) -> None:
        super().__init__()
        self._finished, self._heard = threading.Event(), time.monotonic()

    def start_controller(self, fl_ctx: FLContext) -> None:
        self._server = fl_ctx.get_engine()
        self._server.register_app_command(FORWARD, self._forward)
        self._server.register_app_command(FINISH, self._finish)

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        while not (self._finished.wait(0.2) or abort_signal.triggered):
            if time.monotonic() - self._heard > _ABANDONED_SECONDS:
                return

    def stop_controller(self, fl_ctx: FLContext) -> None:
        self._finished.set()

    def _finish(self, topic: str, data: Any, fl_ctx: FLContext) -> dict[str, Any]:
        self._finished.set()
        return {"finished": True}

    def _forward(self, topic: str, data: dict[str, Any], fl_ctx: FLContext) -> dict[str, Any]:
        self._heard = time.monotonic()

        # One request a site: FLARE's multicast drops every reply if one site is unknown.
        def ask(site: str) -> Message:
            request, started = Shareable({"message": data["sites"][site]}), time.monotonic()
            with self._server.new_context() as context:
                replies = self._server.send_aux_request(
                    [site], FORWARD, request, SILENT_SECONDS, context, True
                )
            reply = (replies or {}).get(site)
            answer = pieces.checked(reply.get("message") if isinstance(reply, Shareable) else None)
            return answer | {"seconds": time.monotonic() - started}

        with ThreadPoolExecutor(len(data["sites"])) as callers:
            return dict(zip(data["sites"], callers.map(ask, data["sites"]), strict=True))


class SiteExecutor(Executor):
    def __init__(self) -> None:
        super().__init__()
        self._turn = threading.Lock()
        self._receiver: Receiver | None = None
        self._gateway: Gateway | None = None

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            collect_rarely()
            self._folder = Path(fl_ctx.get_workspace().get_root_dir())
            fl_ctx.get_engine().register_aux_message_handler(FORWARD, self._receive)

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        return make_reply(ReturnCode.TASK_UNKNOWN)

    def _receive(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        with self._turn:
            if self._receiver is None:
                kit = Kit(self._folder, "site")
                # A site that joined since the last study is a peer in this one.
                network.refresh(kit)
                contacts = kit.contacts()
                self._post = SealedChannel(kit.name, contacts.peer_keys)
                self._receiver = Receiver(contacts.keys[kit.name], self._answer)
        return Shareable({"message": self._receiver.receive(request["message"])})

    def _answer(self, payload: bytes) -> bytes:
        # Imported here, where the heartbeat covers the wait. FLARE times a job's start.
        from fedmerit.deploy import messages
        from fedmerit.deploy.site.gateway import Gateway, OwnSettings
        from fedmerit.federation.messages import Failure

        try:
            if self._gateway is None:
                own = OwnSettings.model_validate_json((self._folder / OWN_SETTINGS).read_bytes())
                self._gateway = Gateway(own, self._folder, self._post)
            return self._gateway.answer(payload)
        except (FedmeritError, OSError):
            message = "It cannot read its policy or write its log. Ask the site to check its kit."
            return messages.encode(Failure(message=message, bad_input=False))
