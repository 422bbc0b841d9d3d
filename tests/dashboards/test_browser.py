"""The dashboard and the report, in a real Chromium."""

import asyncio
import contextlib
import os
import random
import re
import shutil
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from select import select as wait_readable
from urllib.parse import parse_qsl, urlencode, urlparse

import numpy as np
import psutil
import pytest
from playwright.sync_api import Error, expect, sync_playwright
from tornado.httpclient import AsyncHTTPClient, HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

import sgdsweep
from helpers import COMMAND, make_sweep, run_cli, wait_until
from pages import CELL, choose_click, complete_state
from sgdsweep.results.labels import parse_settings
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.report import write_report
from sgdsweep_dashboards.views import VIEWS

# What the plots on screen hold. Bokeh draws on a canvas, so this asks its views.
PLOTTED = """() => {
    if (!window.Bokeh) return ""
    const sources = [...Bokeh.index.query(view => view.model.type == "GlyphRenderer")]
        .filter(view => view.model.visible).map(view => view.model.data_source.data)
    return sources.map(data => Object.values(data).map(column => Array.from(column))).join()
}"""

FIGURE = """[...Bokeh.index.query(view => view.model.name == "plot 0")][0].model"""
MEDIAN = f"""Array.from({FIGURE}.renderers[2].data_source.data.y[0])"""
# Where on the screen the second measured point is.
A_POINT = """() => {
    const [view] = Bokeh.index.query(view => view.model.name == "plot 0")
    const {x, y} = view.model.renderers.find(r => r.glyph.type == "Scatter").data_source.data
    const box = view.el.getBoundingClientRect(), {x_scale, y_scale} = view.frame
    return [box.x + x_scale.compute(x[1]), box.y + y_scale.compute(y[1])]
}"""
RISK = urlencode({"view": "risk", "overlay": "none"} | CELL)
STOPPED = set()  # the ports of servers that tests have ended


@pytest.fixture(scope="module")
def browser_context():
    """One context for all tests, so that they share its cache of Panel's scripts."""
    path = os.environ.get("SGDSWEEP_CHROMIUM") or shutil.which("chromium")
    if not path:
        report = pytest.fail if os.environ.get("SGDSWEEP_REQUIRE_BROWSER") else pytest.skip
        report("no chromium on PATH; install it, or name one in SGDSWEEP_CHROMIUM")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser.new_context(viewport={"width": 1280, "height": 800})


@pytest.fixture
def page(browser_context):
    """Fails the test on a console error, or on a request beyond loopback (which is not sent)."""
    browser_context.clear_cookies()
    faults, page = [], browser_context.new_page()

    def on_request(request):
        if request.url.startswith("http") and urlparse(request.url).hostname != "127.0.0.1":
            faults.append(request.url)

    def on_console(message):
        # A test that stops its server may cut off a stylesheet that is still on its way.
        cut_off, port = (
            "net::ERR_CONNECTION" in message.text,
            urlparse(message.location["url"]).port,
        )
        if message.type == "error" and not (cut_off and port in STOPPED):
            faults.append(message.text)

    page.on("request", on_request)
    page.on("console", on_console)
    page.on("pageerror", lambda error: faults.append(str(error)))
    yield page
    page.close()
    assert faults == []


@contextlib.contextmanager
def start_dashboard(*arguments, command=COMMAND):
    command = [*command, "dashboard", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http\S+", process.stdout.readline())[0]
            yield process, address
            STOPPED.add(urlparse(address).port)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(full_store, client, tmp_path_factory):
    """The dashboard's process and address, and a small second store."""
    small = tmp_path_factory.mktemp("served") / "small.zarr"
    sgdsweep.run(make_sweep(), small, client)
    with start_dashboard(full_store, small) as (process, address):
        yield process, address, small


@pytest.fixture(scope="module")
def report(full_store, tmp_path_factory):
    return write_report(full_store, tmp_path_factory.mktemp("report") / "r.html", {})


@pytest.fixture(params=["dashboard", "report"])
def address(request):
    """To which a query is added. Both have to behave alike."""
    if request.param == "report":
        return f"{request.getfixturevalue('report').as_uri()}#"
    return f"{request.getfixturevalue('server')[1]}&"


def wait_for_new_plot(page, before=""):
    """What is plotted, once that has changed and come to rest."""

    def read_if_stable():
        with contextlib.suppress(Error):  # a page that reloads cannot be asked
            now = page.evaluate(PLOTTED)
            page.wait_for_timeout(200)
            return now if now != before and now == page.evaluate(PLOTTED) else ""

    return wait_until(read_if_stable, 30)


@pytest.mark.long
def test_dashboard_listens_on_loopback(server):
    sockets = psutil.Process(server[0].pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def select_option(page, label, value):
    page.get_by_role("combobox", name=label).select_option(value)


@pytest.mark.long
def test_every_view_follows_its_selectors(page, address, full_store):
    page.goto(address)
    expect(page.get_by_text("complete", exact=True)).to_be_visible(timeout=30_000)
    tree, plotted = sgdsweep.open(full_store), ""
    usable = [
        view
        for view in VIEWS.values()
        if view.name != "explore" and not view.explain_unavailable(tree)
    ]
    for index, view in enumerate(usable):
        page.get_by_text(view.title, exact=True).first.click()
        plotted = wait_for_new_plot(page, plotted)
        select_option(page, "spectrum", "ramp" if index % 2 else "<b>x</b>")
        plotted = wait_for_new_plot(page, plotted)


@pytest.mark.long
def test_back_and_forward_show_the_stored_values(page, address, full_store):
    medians = sgdsweep.open(full_store)["bands/risk_median"]
    page.goto(address + RISK)
    plotted = wait_for_new_plot(page)
    for move, spectrum in (
        (lambda: select_option(page, "spectrum", "<b>x</b>"), "<b>x</b>"),
        (page.go_back, "ramp"),
        (page.go_forward, "<b>x</b>"),
    ):
        move()
        plotted = wait_for_new_plot(page, plotted)
        assert np.array_equal(page.evaluate(MEDIAN), medians.sel(CELL | {"spectrum": spectrum}))


@pytest.mark.long
def test_a_selector_keeps_the_zoom_and_a_switch_the_curves(page, address):
    page.goto(address + RISK)
    plotted = wait_for_new_plot(page)
    page.evaluate(f"{FIGURE}.y_range.setv({{start: 0.02, end: 0.03}})")
    select_option(page, "spectrum", "<b>x</b>")
    wait_for_new_plot(page, plotted)
    assert page.evaluate(f"{FIGURE}.y_range.end") == 0.03
    page.get_by_text("log risk").click()
    page.wait_for_function(f"{FIGURE}.y_scale.type == 'LinearScale'")
    assert page.evaluate(f"{FIGURE}.y_range.end") > max(page.evaluate(MEDIAN))


@pytest.mark.long
def test_the_tooltip_of_a_fit_does_not_cover_that_of_a_measured_point(page, address):
    page.goto(f"{address}view=concentration&overlay=none")
    wait_for_new_plot(page)
    page.mouse.move(*page.evaluate(A_POINT))
    expect(page.get_by_text("measured:")).to_be_visible()
    above = f"{FIGURE}.toolbar.tools.filter(tool => tool.attachment == 'above')"
    assert page.evaluate(f"{above}.map(tool => tool.tooltips[0][0])") == ["measured"]


@pytest.mark.long
def test_plots_fit_a_narrow_viewport(page, address):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(address + RISK)
    wait_for_new_plot(page)
    for box in (canvas.bounding_box() for canvas in page.locator("canvas").all()):
        assert 300 < box["width"] <= 390 - box["x"]


@pytest.mark.long
def test_invalid_link_shows_its_error_and_offers_reset(page, address):
    errors = {"d=17": "d = 17 is not in", "gama=1": "has no .gama", "trials=yes": "trials = yes"}
    for setting, pattern in (errors | {"ylim=0,1": "axis is logarithmic"}).items():
        page.goto(f"{address}view=risk&{setting}")
        expect(page.get_by_text(re.compile(pattern))).to_be_visible(timeout=30_000)
        assert not page.evaluate(PLOTTED)
    page.get_by_text("Start afresh").click()
    assert wait_for_new_plot(page)


@pytest.mark.long
def test_a_label_stays_text_among_the_overlaid_values(page, address):
    page.goto(f"{address}view=risk&overlay=spectrum")
    wait_for_new_plot(page)
    assert page.get_by_text("<b>x</b>").count() >= 2  # in the picker and in the legend
    assert not page.locator("b", has_text=re.compile("^x$")).count()


@pytest.mark.long
def test_report_clicks_match_dashboard(page, report, full_store):
    tree, generator = sgdsweep.open(full_store), random.Random(0)
    views = [
        name
        for name, view in VIEWS.items()
        if name != "explore" and not view.explain_unavailable(tree)
    ]
    page.goto(report.as_uri())
    click = """([text, key, values]) => {
        const query = new URLSearchParams(text)
        return String(applyClick(select(query.get("view"), query, true), key, values))
    }"""
    dashboard = Dashboard({"a": full_store}, {"view": "risk"})
    for _ in range(100):
        key, value = choose_click(tree, state := dashboard.state, views, generator)
        values = value if isinstance(value, list) else [value]
        result = page.evaluate(click, [urlencode(state, doseq=True), key, values])
        dashboard.apply_setting(key, value)
        expected = complete_state(tree, dashboard.state)
        assert complete_state(tree, parse_settings(parse_qsl(result))) == expected


@pytest.mark.long
def test_report_plots_match_dashboard_in_every_view(page, client, tmp_path):
    keys = {"d": [8, 16, 32, 64], "batch": [1, 2, 4], "gamma": [0.5, 1]}
    keys |= {"spacing": "log", "stop": 3000, "processes": "sgd", "schedule": "linear"}
    sweeps = {"flops": {"schedule": "constant", "targets": [0.1]}}
    sweeps["sample"] = {"samples": 40, "momentum": [0, 0.5]}
    sweeps["step"] = {"model": {"kind": "two_layer", "width": 2}, "init": "random", "d": 16}
    sweeps["step"] |= {"batch": 1, "observables": ["teacher_overlap"]}
    read_figures = """() => embedded.figures.map(figure => [
        figure.title.text, figure.y_range.start, figure.y_range.end,
        figure.renderers.filter(r => r.visible).map(r => Array.from(r.data_source.data.y).flat())
    ])"""
    seen = {"explore"}
    for clock, more in sweeps.items():
        store = tmp_path / f"{clock}.zarr"
        tree = sgdsweep.run(make_sweep(clock=clock, **keys | more), store, client)
        write_report(store, store.with_suffix(".html"), {})
        for name in (n for n in VIEWS.keys() - seen if not VIEWS[n].explain_unavailable(tree)):
            seen.add(name)
            query = {"view": name} | ({"gamma": "1.0", "trials": "True"} if name == "risk" else {})
            page.goto(f"{store.with_suffix('.html').as_uri()}#{urlencode(query)}")
            expect(page.locator("nav a.current")).to_have_text(VIEWS[name].title)
            dashboard = Dashboard({"a": store}, query)
            for figure, shown in zip(dashboard.figures, page.evaluate(read_figures), strict=True):
                title, low, high, curves = shown
                assert title == figure.title.text
                assert (low, high) == pytest.approx((figure.y_range.start, figure.y_range.end))
                columns = [r.data_source.data["y"] for r in figure.renderers if r.visible]
                for expected, actual in zip(columns, curves, strict=True):
                    np.testing.assert_allclose(actual, np.hstack(expected), 1e-9, err_msg=name)
            assert page.locator("#notes li").all_text_contents() == dashboard.rendered.notes
            entries = [e.text for p in dashboard.rendered.plots for e in p.list_legend_entries()]
            assert page.locator(".legend .entry").all_text_contents() == entries
    assert seen == VIEWS.keys()


@pytest.mark.long
def test_every_link_of_a_partial_report_leads_to_a_plot(page, full_store, tmp_path):
    arguments = "--set", "spectrum=ramp", "--set", "batch=4", "--out", "r.html"
    assert run_cli("report", full_store, *arguments, cwd=tmp_path).returncode == 0
    page.goto((tmp_path / "r.html").as_uri())
    follow = """() => [...overview.querySelectorAll("a")].map(a => {
        const query = new URLSearchParams(a.hash.slice(1))
        return select(query.get("view"), query, true)
    }).length"""
    assert page.evaluate(follow) > 3
    assert re.search(r"report of \d{4}-", page.locator("h1").text_content())


@pytest.mark.long
def test_a_download_is_named_after_its_selection(page, server):
    page.goto(f"{server[1]}&{RISK}")
    wait_for_new_plot(page)
    with page.expect_download() as download:
        page.get_by_text("CSV").click()
    assert download.value.suggested_filename.startswith("full_risk_ramp_d=32")
    assert download.value.path().read_text("utf-8-sig").startswith("store,spectrum,")


@pytest.mark.long
def test_pages_and_links_keep_their_cell_as_a_store_grows(page, server, client):
    page.goto(f"{server[1]}&store=small.zarr&view=risk")
    wait_for_new_plot(page)
    link, median = page.url, page.evaluate(MEDIAN)
    sgdsweep.run(make_sweep(d=[16, 32, 64]), server[2], client)
    expect(page.get_by_role("combobox", name="dimension d")).to_be_visible(timeout=30_000)
    assert page.evaluate(MEDIAN) == median
    page.goto(link)
    wait_for_new_plot(page)
    assert page.evaluate(MEDIAN) == median


@pytest.mark.long
def test_moved_store_and_lost_connection_are_reported(page, full_store, tmp_path):
    store = shutil.copytree(full_store, tmp_path / "a.zarr")
    with start_dashboard(store) as (_, address):
        page.goto(f"{address}&{RISK}")
        wait_for_new_plot(page)
        store.rename(tmp_path / "b.zarr")
        select_option(page, "spectrum", "<b>x</b>")
        expect(page.get_by_text("Start afresh")).to_be_visible(timeout=30_000)
        assert not page.evaluate(PLOTTED)
    expect(page.get_by_text("connection to the dashboard is lost")).to_be_visible(timeout=30_000)


@pytest.mark.long
def test_dashboard_requires_its_token(page, server):
    bare_url = server[1].partition("?")[0]
    for url in bare_url, f"{bare_url}?token=wrong":
        assert page.request.get(url).status == 403
    page.goto(f"{server[1]}&{RISK}")
    assert wait_for_new_plot(page)
    assert "token" not in page.url
    page.reload()
    assert wait_for_new_plot(page)


async def connect_websocket(url, host, origin, has_cookie):
    """Return whether the websocket accepts these headers. The connection is always to loopback."""
    page = await AsyncHTTPClient().fetch(url)
    session = re.search(r'"token":\s*"([^"]+)"', page.body.decode())[1]
    cookies = [cookie.partition(";")[0] for cookie in page.headers.get_list("Set-Cookie")]
    headers = {
        "Host": host,
        "Origin": f"http://{origin}",
        "Cookie": "; ".join(cookies * has_cookie),
    }
    request = HTTPRequest(f"ws://{urlparse(url).netloc}/ws", headers=headers)
    try:
        (await websocket_connect(request, subprotocols=["bokeh", session])).close()
    except HTTPClientError:
        return False
    return True


@pytest.mark.parametrize(
    ("origin", "has_cookie", "expected"),
    [
        ("localhost:5007", True, True),
        ("localhost:5007", False, False),
        ("localhost:8888", True, False),
        ("other.invalid", True, False),
    ],
)
@pytest.mark.long
def test_websocket_requires_token_and_same_origin(server, origin, has_cookie, expected):
    with ThreadPoolExecutor(1) as thread:  # Playwright has an event loop in this one
        connection = connect_websocket(server[1], "localhost:5007", origin, has_cookie)
        assert thread.submit(asyncio.run, connection).result() == expected


class Proxy(socketserver.BaseRequestHandler):
    """As JupyterHub's: it serves the dashboard below a path, under a host name of its own."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as behind:
            other = {self.request: behind, behind: self.request}
            while data := (side := wait_readable(other, [], [])[0][0]).recv(2**16):
                if side is self.request and data.startswith(b"GET "):
                    assert data.startswith(b"GET /user/me/proxy/")
                    data = data.replace(b"/user/me/proxy/", b"/", 1)
                    data = re.sub(rb"Host: .*", b"Host: hub.invalid\r", data)
                other[side].sendall(data)


@pytest.mark.long
def test_dashboard_works_behind_proxy(page, full_store):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads = True
        public = f"http://127.0.0.1:{proxy.server_address[1]}/user/me/proxy/"
        with start_dashboard(full_store, "--proxy", public) as (process, url):
            (listening,) = psutil.Process(process.pid).net_connections()
            proxy.target = listening.laddr.port
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            assert url.startswith(f"{public}?token=")
            assert page.request.get(public).status == 403
            page.goto(f"{url}&{RISK}")
            plotted = wait_for_new_plot(page)
            select_option(page, "spectrum", "<b>x</b>")
            wait_for_new_plot(page, plotted)
            assert [cookie["path"] for cookie in page.context.cookies()] == ["/user/me/proxy"]
            page.goto("about:blank")
        proxy.shutdown()
