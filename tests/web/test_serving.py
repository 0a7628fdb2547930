"""The server that runs beside a site's own work."""

import http.client
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from fedmerit.web.site import serving


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_pages_stop_with_the_site_though_a_browser_keeps_its_connection(tmp_path):
    before = set(threading.enumerate())
    with serving(tmp_path, "a", 0) as address:
        browser = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
        browser.request("GET", "/report.css")
        assert browser.getresponse().read()
        (loop,) = (t for t in set(threading.enumerate()) - before if t.name.endswith("(run)"))
    with closing(browser):
        assert not loop.is_alive()
        assert browser.sock.recv(1) == b""
