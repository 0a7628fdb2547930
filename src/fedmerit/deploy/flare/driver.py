"""FLARE's WebSocket driver, with what it lacks: a proxy, and a server that admits only members."""

import asyncio
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from cryptography import x509
from nvflare.fuel.f3.communicator import driver_mgr
from nvflare.fuel.f3.drivers import net_utils
from nvflare.fuel.f3.drivers.aio_http_driver import WS_PATH, AioHttpDriver
from nvflare.fuel.f3.drivers.driver_params import DriverParams

from fedmerit.core.errors import InputError
from fedmerit.deploy.flare import network
from fedmerit.deploy.kits.kit import MEMBERS, Kit, fingerprint

_RECHECK_SECONDS = 2


class MembersDriver(AioHttpDriver):
    def connect(self, connector: Any) -> None:
        if (via := network.proxy()) is None:
            super().connect(connector)
            return
        self.connector, params = connector, connector.params
        self.ssl_context = net_utils.get_ssl_context(params, False)
        url = f"wss://{params[DriverParams.HOST.value]}:{params[DriverParams.PORT.value]}/{WS_PATH}"

        async def through_proxy() -> None:
            # The password goes in a header, so that no logged address holds it.
            async with (
                aiohttp.ClientSession() as session,
                session.ws_connect(
                    url,
                    ssl=self.ssl_context,
                    proxy=f"http://{via.netloc.rpartition('@')[2]}",
                    proxy_headers=network.proxy_headers(via),
                ) as socket,
            ):
                await self._connection_handler(socket)

        self.aio_context.run_coro(through_proxy()).result()

    async def _websocket_handler(self, request: web.Request) -> web.StreamResponse:
        folder = Path(self.connector.params[DriverParams.CA_CERT.value]).parents[1]
        transport: Any = request.transport
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        key = fingerprint(x509.load_der_x509_certificate(certificate).public_key())
        if refusal := _refusal(folder, key):
            return web.Response(status=refusal)
        if network.MEMBERS_QUERY in request.query:
            kit, known = Kit(folder), request.headers.get(network.ISSUED_HEADER)
            if not kit.has_list or kit.members().issued.isoformat() == known:
                return web.Response(status=HTTPStatus.NO_CONTENT)
            return web.Response(body=(folder / MEMBERS).read_bytes())

        async def cut_off_once_removed() -> None:
            while not _refusal(folder, key):
                await asyncio.sleep(_RECHECK_SECONDS)
            transport.abort()

        watch = asyncio.create_task(cut_off_once_removed())
        try:
            return await super()._websocket_handler(request)
        finally:
            watch.cancel()


def _refusal(folder: Path, key: str) -> HTTPStatus | None:
    try:
        kit = Kit(folder)
        members = kit.members() if kit.has_list else None
    except InputError:
        return HTTPStatus.SERVICE_UNAVAILABLE
    if members is None or key in members.fingerprints:
        return None
    return HTTPStatus.GONE if key in members.retired else HTTPStatus.FORBIDDEN


def use() -> None:
    """FLARE's `register` keeps the first driver of a scheme, which is its own."""
    driver_mgr.drivers.update(dict.fromkeys(MembersDriver.supported_transports(), MembersDriver))
