"""How the local engine shares sites out over threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fedmerit.core.errors import InputError
from fedmerit.federation.engines.local import LocalEngine

REQUEST = SimpleNamespace(is_brief=lambda site: False)


def exchange(answers, threads):
    data = SimpleNamespace(tables_on_disk=False, is_tiny=False, prepared=None)
    sites = {name: SimpleNamespace(data=data, answer=own) for name, own in answers.items()}
    with ThreadPoolExecutor(threads) as helpers:
        engine = LocalEngine(sites, helpers, threads)
        return engine.exchange(dict.fromkeys(sites, REQUEST), lambda: None)


def test_the_caller_answers_sites_beside_its_helper():
    both = threading.Barrier(2, timeout=30)

    def answer(request):
        both.wait()
        return threading.get_ident()

    replies = exchange(dict.fromkeys("ba", answer), 2)
    assert list(replies) == ["b", "a"]
    assert len({*replies.values()} - {threading.get_ident()}) == 1


def test_the_first_site_s_error_is_shown_although_a_later_one_fails_sooner():
    failed = threading.Event()

    def slow(request):
        failed.wait(30)
        raise InputError("first")

    def quick(request):
        failed.set()
        raise InputError("second")

    with pytest.raises(InputError, match="first"):
        exchange({"a": slow, "b": quick}, 2)
