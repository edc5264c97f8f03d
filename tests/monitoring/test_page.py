"""The status page, in Chromium. Screenshots are left in pytest's temporary folder."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from cases import FIXTURES, recorded_calls
from serving import serve

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
KEY = "pteron-test-key-0123456789abcdef"
DEVICES = ["--device", "sim:0,memory=2MiB", "--device", "cpu,memory=256MiB"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    # No name resolves, so the browser reaches nothing but the server.
    options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        yield page
        assert faults == []


def test_it_shows_what_sits_where_and_how_each_model_does(binary, repository, page, tmp_path):
    with serve(binary, repository, *DEVICES) as server:
        for model, count in [("resnet-xnnpack", 40), ("bert-xnnpack", 15)]:
            for _ in range(count):
                server.infer(model, recorded_calls(model)[0].inputs)
        reply = server.client.get_model_repository_index()
        loaded = {model.name for model in reply.models if model.state == "READY"}

        urls = []
        page.on("request", lambda request: urls.append(request.url))
        origin = f"http://{server.http_address}"
        page.goto(origin)
        expect(page.locator("#health")).to_have_text("ready")
        expect(page.locator("#devices h3")).to_have_text(["sim:0", "cpu"])
        card = page.locator("#devices section").first
        expect(card).to_contain_text(re.compile(r"simulated.*\d+% busy.*of 2 MiB\d+% full"))
        tenants = set(page.locator("#devices li .name").all_inner_texts())
        assert tenants - {"Working memory"} == loaded

        row = page.get_by_role("row").filter(has_text="resnet-xnnpack")
        expect(row.locator(".trend > span").first).to_be_attached()
        _, state, _, _, rate, p50, p99, failed, _ = row.locator("td").all_inner_texts()
        assert (state, failed) == ("ready", "\N{EN DASH}")
        assert 40 / 65 <= float(rate) <= 40 / 5
        assert all(re.fullmatch(r"[\d.]+ m?s", time) for time in (p50, p99))
        expect(page.locator("#models .problem")).to_contain_text("example::warp")
        expect(page.locator("#models .note")).to_contain_text("text, with a context of 320")
        assert set(urls) == {f"{origin}/", f"{origin}/status"}

        for scheme, width in [("light", 1280), ("dark", 1280), ("light", 390)]:
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=tmp_path / f"{scheme}-{width}.png", full_page=True)
            assert page.locator("html").evaluate("node => node.scrollWidth") == width

        os.kill(server.pid, signal.SIGTERM)
        expect(page.locator("#health")).to_have_text("no answer")


def test_text_from_the_repository_is_shown_as_text(binary, page, tmp_path):
    (tmp_path / "model.pte").symlink_to(FIXTURES / "add" / "model.pte")
    (tmp_path / "model.toml").write_text(f'"{MARKUP}" = 1')
    with serve(binary, tmp_path, "--device", "cpu") as server:
        page.goto(f"http://{server.http_address}")
        expect(page.locator("#models .problem")).to_contain_text(MARKUP)
        expect(page.locator("img, b")).to_have_count(0)


def test_names_are_shown_as_text_whatever_they_hold(binary, page):
    """The server allows no such names, so its answer is rewritten on the way."""

    def spoil(route):
        status = route.fetch().json()
        (device,), (model,) = status["devices"], status["models"]
        device["name"] = device["description"] = device["fault"] = model["name"] = MARKUP
        model["versions"][0]["replicas"][0]["device"] = MARKUP
        route.fulfill(json=status)

    with serve(binary, "--device", "cpu") as server:
        page.route("**/status", spoil, times=1)
        page.clock.install()
        page.clock.pause_at("2100-01-01")
        page.goto(f"http://{server.http_address}")
        expect(page.get_by_text(MARKUP, exact=True)).to_have_count(6)
        expect(page.locator("img, b")).to_have_count(0)


def test_a_stranger_sees_nothing_and_a_key_opens_the_page(binary, page, tmp_path):
    with serve(binary, "--device", "cpu", environment={"PTERON_API_KEY": KEY}) as server:
        page.goto(f"http://{server.http_address}")
        field = page.get_by_label("API key")
        expect(field).to_be_visible()
        assert "digits" not in page.inner_html("body")
        page.screenshot(path=tmp_path / "sign-in.png")

        field.fill(KEY[::-1])
        field.press("Enter")
        expect(page.get_by_role("alert")).to_be_visible()
        assert "digits" not in page.inner_html("body")

        field.fill(f" {KEY} ")
        field.press("Enter")
        expect(page.locator("#models")).to_contain_text("digits")
        page.reload()
        expect(page.locator("#models")).to_contain_text("digits")
        assert KEY not in page.url

        page.get_by_role("button", name="Sign out").click()
        assert "digits" not in page.inner_html("body")
        page.reload()
        expect(field).to_be_visible()
