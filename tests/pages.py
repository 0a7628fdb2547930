"""The browser apps as their users meet them: a real process, or a client that holds the token."""

import html
import io
import re
import subprocess
from contextlib import contextmanager

from helpers import COMMAND

from fedmerit.web.serving import Guard

PORT = 8765
ORIGIN = f"http://127.0.0.1:{PORT}"
_LINK = re.compile(r"<a [^>]*>(“[^<]*)</a>")


@contextmanager
def running_app(folder, *flags):
    """Yields the process and the address that it printed."""
    arguments = [*COMMAND, "ui", folder, "--no-browser", *flags]
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


class Visitor:
    """Flask's test client, sending what a browser on the app's own page would. No socket opens."""

    def __init__(self, make_app):
        self.guard = Guard(PORT)
        self.app = make_app(self.guard)
        self.app.config["SERVER_NAME"] = f"127.0.0.1:{PORT}"
        self.client = self.app.test_client()
        self.client.get(self.guard.address)

    def get(self, path, **query):
        return self.client.get(path, query_string=query or None, follow_redirects=True)

    def post(self, path, **data):
        return self.client.post(path, data=data, headers={"Origin": ORIGIN}, follow_redirects=True)

    def pay(self, address, **terms):
        shown = self.post(f"{address}/payment", **terms)
        return self.post(f"{address}/payment", record="", previewed=previewed(shown), **terms)

    def begin(self, files):
        """Uploads tables or bytes by name, and returns the new study's address."""
        reply = self.post("/studies", files=[upload(*pair) for pair in files.items()])
        return reply.request.path.removesuffix("/files")


def upload(name, content):
    return io.BytesIO(content if isinstance(content, bytes) else content.write_csv().encode()), name


def previewed(reply):
    return re.search(r'name="previewed" value="(\w+)"', reply.text)[1]


def text(reply):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", _LINK.sub(r"\1", reply.text))).split())


@contextmanager
def tab(browser, address, width=1100):
    """A page that must raise no error, break no content policy and fetch from nowhere else."""
    origin, faults = address.partition("/?")[0], []
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        context.set_default_timeout(180_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(address)
        yield page
    assert faults == []


def press(page, name, role="button"):
    """By keyboard, and on to the next page, which must have no fault and label its controls."""
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.press("Enter")
    assert faults_of(page) == []
    unlabelled = """[...document.querySelectorAll("input:not([type=hidden]), select, textarea")]
        .filter(control => !control.labels.length && !control.ariaLabel).map(control => control.name)"""
    assert page.evaluate(unlabelled) == []


FLAG = re.compile(r"(?<![\w'-])--[a-z][a-z-]+")
_CLIPPED = """() => [...document.querySelectorAll("main *")].filter(own => {
    const box = own.getBoundingClientRect();
    const isShown = own.checkVisibility() && box.width > 1 && !own.closest("svg, pre, .unseen");
    return isShown && (box.right > innerWidth + 1 || box.left < -1);
}).map(own => { const table = own.closest("table");
    return table?.id || (table ?? own).outerHTML.slice(0, 80); })"""
_OVERLAPPING = """() => [...document.querySelectorAll("figure svg, th.plot")].flatMap(chart => {
    const labels = [...chart.querySelectorAll("text, span")].filter(own => own.checkVisibility());
    const boxes = labels.map(own => own.getBoundingClientRect()), frame = chart.getBoundingClientRect();
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    const isCut = box => chart.tagName == "svg" && (box.left < frame.left - 1 || box.right > frame.right + 1);
    return labels.filter((own, i) => isCut(boxes[i]) || boxes.some((box, j) => j < i && meet(box, boxes[i])))
        .map(own => own.textContent);
})"""


def faults_of(page):
    """Flags in the prose, what lies beyond the window, and chart labels that overlap or are cut."""
    prose = page.evaluate("""() => {
        const copy = document.body.cloneNode(true);
        copy.querySelectorAll("pre, style, textarea").forEach(own => own.remove());
        return copy.textContent;
    }""")
    return sorted({*FLAG.findall(prose), *page.evaluate(_CLIPPED), *page.evaluate(_OVERLAPPING)})


def choose_files(page, label, tables):
    files = [
        {"name": f"{name}.csv", "mimeType": "text/csv", "buffer": upload(name, own)[0].read()}
        for name, own in tables.items()
    ]
    with page.expect_navigation():
        page.get_by_label(label).set_input_files(files)


def fill(scope, entries):
    """Each field by its label, wherever it is folded."""
    for label, value in entries.items():
        control = scope.get_by_label(label, exact=True).last
        control.evaluate("own => own.closest('details')?.setAttribute('open', '')")
        if control.evaluate("own => own.tagName") == "SELECT":
            control.select_option(label=value)
        else:
            control.fill(value)


def chosen(page, tables, label, entries=(), model="Regression", tick=()):
    """From the first page to the review."""
    choose_files(page, "Choose files", tables)
    press(page, "Continue")
    page.get_by_role("radio", name=re.compile(f"^{model}")).check()
    fill(page, {"Column to predict": label, **dict(entries)})
    for name in tick:
        box = page.get_by_label(re.compile(f"^{name}")).first
        box.evaluate("own => own.closest('details')?.setAttribute('open', '')")
        box.check()
    press(page, "Continue")


def finished(page, *arguments, **keywords):
    chosen(page, *arguments, **keywords)
    press(page, "Start the run")


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).first.click()
    return download.value


def statement(page, site):
    """The text of a site's statement, which is opened at a phone's width."""
    content = downloaded(page, f"the statement of {site}").path().read_text()
    with page.context.new_page() as own:
        own.set_content(content)
        assert faults_of(own) == []
        return " ".join(own.inner_text("main").split())


def rows(page, table):
    return [" ".join(own.split()) for own in page.locator(f"{table} tbody tr").all_inner_texts()]
