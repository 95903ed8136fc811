import os

import pytest
from playwright.sync_api import sync_playwright

import tunespace as ts
from tunespace.store.records import Record
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload
from tunespace.workloads.workload import Workload

HOSTILE = '<img src=x onerror="document.title=1">&amp;'


@pytest.mark.slow
def test_the_page_shows_the_search_in_a_browser_and_loads_nothing(tool, cli, tmp_path):
    db = tmp_path / "tunespace.db"
    result = ts.tune("matmul:32x32x32:f32", trials=4, db=db)
    ts.tune(Workload(HOSTILE, load_workload("sum:8x64:f32").func), trials=1, db=db)
    with Store(db, writable=True) as store:
        key, record = next(store.history())
        for i in range(2):
            store.add(key, Record(f"bad{i}", record.family, record.space, "wrong", reason=f"{HOSTILE} {i}"), "{}")
    cli("report", "-o", "report.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or tool("chromium"), args=flags)
        page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda x: requests.append(x.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert requests == [page.url]
        assert page.locator("img").count() == 0
        assert sorted(page.locator(".tasks .name").all_inner_texts()) == [HOSTILE, "matmul:32x32x32:f32"]
        assert page.locator("svg .best").first.bounding_box()["width"] > 0
        assert result.family in page.locator(".families").inner_text()
        assert page.locator(".failures td").all_inner_texts()[:2] == ["2", f"wrong: {HOSTILE} 0"]
        page.locator(".tasks a", has_text="matmul").click()
        task = page.locator("section > details", has_text="matmul:32x32x32:f32")
        task.get_by_text("TVMScript", exact=True).click()
        assert task.locator("pre:visible").inner_text().strip() == result.script.strip()
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
