"""The console, in headless Chromium. Screenshots go to pytest's folder for each test."""

import importlib.util
import shutil

import pytest

from sandboxd.errors import Denied
from tests.rig import eventually, need, need_programs
from tests.rig.daemon import processes_named, unique_sleep

MARKUP = "<img src=x onerror=document.title=1><b>"


def test_the_page_has_a_strict_policy_and_needs_no_token(ruled):
    page = ruled.http("GET", "/console", token="")
    policy = page.headers["Content-Security-Policy"]
    assert page.status == 200
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_an_admin_stops_a_process_in_a_narrower_guest(agent, admin):
    narrower = agent.narrow({"filesystem": {"workspace": "read"}})
    kept, stopped = agent.spawn("sleep 300"), narrower.spawn("sleep 301")
    (session,) = admin.http("GET", f"/overview?match={agent.id}").body["sessions"]
    ids = {process["command"]: process["id"] for process in session["processes"]}
    assert admin.http("DELETE", f"/sessions/{agent.id}/processes/{ids['sleep 301']}").status == 200
    assert stopped.wait().exit_code == 137
    assert [process["id"] for process in agent.ps() if process["running"]] == [kept.id]


class Page:
    def __init__(self, driver):
        self.driver = driver

    def js(self, script, *arguments):
        return self.driver.execute_script(f"return {script}", *arguments)

    def text(self, selector):
        return self.js("document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        # Not sent to an element, which a refresh may remove meanwhile.
        ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, selector):
        eventually(
            lambda: self.js("document.activeElement.matches(arguments[0])", selector) or self.press("\t")
        )

    def look(self, scheme, width, file):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.save_screenshot(str(file))
        assert self.js("document.documentElement.scrollWidth") <= width
        return self.js("getComputedStyle(document.body).backgroundColor")


@pytest.fixture
def page(ruled):
    need_programs("chromium", "chromedriver")
    need(importlib.util.find_spec("selenium"), "needs the selenium package")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "no-sandbox",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.get(f"{ruled.url}/console")
        yield Page(driver)


@pytest.mark.slow
def test_the_console_from_the_keyboard(ruled, admin, page, meanwhile, tmp_path):
    page.press(ruled.token, "\n")
    eventually(lambda: "needs an admin token" in page.text("#notice"))
    page.press(admin.token, "\n")
    eventually(lambda: "none waiting" in page.text("main"))

    with ruled.client().create("keyboard", labels={"note": MARKUP}) as session:
        session.spawn(f"sleep {(seconds := unique_sleep())} # {MARKUP}")
        session.exists(MARKUP)
        with pytest.raises(Denied):
            session.shell("git push")
        call = meanwhile(session.shell, f"touch a # {MARKUP} \x1b[31m\u202e {'w' * 200}")
        for place in ("#approvals", "[data-labels]", ".process", "#audit"):
            eventually(lambda place=place: MARKUP in page.text(place))
        assert "\\u{1b}[31m\\u{202e}" in page.text("#approvals")
        assert page.js("document.querySelectorAll('img, b').length") == 0
        assert page.look("light", 1200, tmp_path / "wide.png") != page.look(
            "dark", 360, tmp_path / "phone.png"
        )

        page.tab_to("[data-once]")
        page.press("\n")
        assert call.result().exit_code == 0
        page.tab_to("[data-stop]")
        page.press("\n")
        eventually(lambda: not processes_named(seconds))
        page.tab_to("#audit-filter")
        page.press(f"denied {session.id}")
        eventually(lambda: page.js("document.querySelectorAll('.record').length") == 1)
        assert "releases go through CI" in page.text("#audit")
        page.tab_to("#sessions-filter")
        page.press("keyboard")
        eventually(lambda: page.text("#sessions-count") == "1")
        page.tab_to("[data-destroy]")
        page.press("\n")
        page.driver.switch_to.alert.accept()
        eventually(lambda: ruled.http("GET", f"/sessions/{session.id}").status == 404)
    assert not [line for line in page.driver.get_log("browser") if line["source"] != "network"]
