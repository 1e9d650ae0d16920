"""The labeling page in a real browser, and its server's access control."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.labeling.server import Session, create_app
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_csv_by_stem, wait_for_process

pytestmark = pytest.mark.usefixtures("project")

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 667}


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, or else Playwright's. It can reach only loopback."""
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[only_loopback])


@pytest.fixture
def start_server():
    """A function that starts `label`, and returns the process and its URL."""
    processes = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.

    def start_process():
        command = [sys.executable, "-m", "biat_tsc.main", "label", "--workdir=run"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, **pipes))
        return processes[-1], processes[-1].stdout.readline().strip()

    yield start_process
    for server in processes:
        server.kill()
        server.communicate()


@pytest.fixture
def open_page(browser):
    """A function that opens a tab. None may throw, violate the CSP or fetch from another origin."""
    contexts, errors = [], []

    def open_tab(url, viewport=DESKTOP):
        contexts.append(browser.new_context(viewport=viewport, has_touch=viewport == PHONE))
        page, origin = contexts[-1].new_page(), url.partition("?")[0]
        page.on("pageerror", errors.append)
        page.on("console", lambda x: "Content Security" in x.text and errors.append(x.text))
        page.on("request", lambda x: x.url.startswith(origin) or errors.append(x.url))
        page.goto(url)
        wait_until_idle(page)
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert errors == []


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def get_shown_stem(page):
    return Path(page.locator("#path").inner_text()).stem


def press_key(page, key):
    """Returns the stem of the image that was shown when `key` was pressed."""
    image = get_shown_stem(page)
    page.keyboard.press(key)
    wait_until_idle(page)
    return image


def get_first_choice(page):
    return page.locator("#choices button").first.inner_text().removeprefix("1").strip()


def read_annotations():
    return {stem: row["label"] for stem, row in read_csv_by_stem("run/answers.csv").items()}


def test_keyboard_session_ends_in_an_updated_run(start_server, open_page):
    server, url = start_server()
    page, expected = open_page(url), {}
    assert page.locator("#image").bounding_box()["height"] > 700
    expect(page.locator("#caveat")).to_contain_text("both estimates")

    skipped, mislabeled = press_key(page, "s"), press_key(page, "2")
    assert list(read_annotations()) == [mislabeled]
    press_key(page, "u")
    assert read_annotations() == {} and get_shown_stem(page) == mislabeled
    expected[press_key(page, "0")] = "unknown"
    page.keyboard.type("/GRE")
    expected[press_key(page, "Enter")] = "green"
    for _ in range(8):
        assert "→" not in page.locator("#estimate").inner_text()
        expected[get_shown_stem(page)] = get_first_choice(page)
        press_key(page, "1")
        assert read_annotations() == expected
    expect(page.locator("#estimate")).to_contain_text("→")
    assert skipped not in expected

    page.get_by_role("switch").click()
    wait_until_idle(page)
    for _ in range(20):
        expected[get_shown_stem(page)] = get_first_choice(page)
        press_key(page, "1")
    expect(page.locator("#caveat")).to_contain_text("20 random annotations")
    expect(page.locator("#estimate")).to_contain_text("90% confidence")
    expect(page.locator("#estimate")).to_contain_text("The model alone was right on")

    page.locator("#finish").click()
    wait_for_process(server)
    rows, results = (
        read_csv_by_stem("run/predictions.csv"),
        json.loads(Path("run/results.json").read_text()),
    )
    assert {
        x: "unknown" if rows[x]["status"] == "unknown" else rows[x]["label"] for x in expected
    } == expected
    assert (results["answers"], results["audit"]["images"]) == (30, 20)
    assert rows["red0"]["path"] == "night/red/red0.png"


def test_phone_layout_fits_and_class_names_are_escaped(start_server, open_page):
    page, name = (
        open_page(start_server()[1], PHONE),
        '=<img src=x onerror="document.title=1">' + "w" * 80,
    )
    for control in ("#image", "#choices", "#none", "#skip", "#undo"):
        expect(page.locator(control)).to_be_in_viewport(ratio=1)

    page.locator("#search").fill(name)
    press_key(page, "Enter")
    assert not Path("run/answers.csv").exists()  # Enter alone creates no class.
    expect(page.locator(".new")).to_contain_text("nearest: ")
    image = get_shown_stem(page)
    page.locator(".new").tap()
    wait_until_idle(page)

    assert read_annotations() == {image: f"'{name}"}
    page.locator("#search").fill("onerror")
    expect(page.locator("#choices button").first).to_contain_text(name)
    assert page.locator("img").count() == 1 and page.title() != "1"
    main = page.locator("main")
    assert main.evaluate("x => x.scrollWidth") <= main.bounding_box()["width"] <= PHONE["width"]


def test_enter_chooses_the_exact_name_among_classes_that_differ_in_punctuation(
    start_server, open_page
):
    for file in (Path("run/config.json"), Path("run/results.json")):
        file.write_text(file.read_text().replace('"blue"', '"A"').replace('"green"', '"A-"'))
    page, expected = open_page(start_server()[1]), {}
    for typed in ("A-", "a-", "A"):
        page.keyboard.type(f"/{typed}")
        expected[press_key(page, "Enter")] = typed.upper()
    assert read_annotations() == expected


def test_reload_second_tab_and_kill_lose_no_annotation(start_server, open_page):
    server, url = start_server()
    first_tab = open_page(url)
    first_stem = press_key(first_tab, "0")
    first_tab.reload()
    wait_until_idle(first_tab)
    assert get_shown_stem(first_tab) != first_stem and first_tab.locator("#undo").is_enabled()

    second_tab = open_page(url)
    second_stem = press_key(first_tab, "0")
    assert press_key(second_tab, "1") == second_stem
    expect(second_tab.locator("#message")).to_contain_text("annotated 'unknown' elsewhere")
    assert read_annotations() == {first_stem: "unknown", second_stem: "unknown"}
    expected = {first_stem: "unknown", second_stem: get_first_choice(second_tab)}
    press_key(second_tab, "1")
    press_key(first_tab, "u")  # The other tab has replaced that annotation, so this undoes nothing.
    assert read_annotations() == expected
    press_key(second_tab, "u")
    assert read_annotations() == (expected := expected | {second_stem: "unknown"})

    server.kill()
    server.wait()
    unsaved = press_key(second_tab, "1")
    expect(second_tab.locator("#message")).to_contain_text("Not saved")
    assert get_shown_stem(second_tab) == unsaved and read_annotations() == expected

    server, url = start_server()
    third_tab = open_page(url)
    expect(third_tab.locator("#counts")).to_contain_text("2 of 96")
    Path("run/answers.csv").unlink()  # So that Ctrl-C has nothing to update.
    server.send_signal(signal.SIGINT)
    assert "token" not in wait_for_process(server)[1]


@pytest.fixture
def client():
    return create_app(
        Session(ActiveLearner(RunDirectory("run"))), "secret", pytest.fail
    ).test_client()


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {}),
        ("?token=secreT", {}),
        ("?token=%C3%A9", {}),
        ("?token=secret", {"Host": "rebound.example"}),
        ("?token=secret", {"Origin": "http://localhost:1"}),
        ("?token=secret", {"Origin": "null"}),
    ],
)
def test_nothing_is_served_without_the_token_or_to_another_origin(query, headers, client):
    responses = [
        client.get(path + query, headers=headers) for path in ("/", "/page.js", "/image/0")
    ]
    for path in ("/answer", "/next", "/finish"):
        responses.append(
            client.post(path + query, headers=headers, json={"row": 0, "label": "red"})
        )
    assert {response.status_code for response in responses} <= {400, 403}
    assert not Path("run/answers.csv").exists()


def test_only_the_runs_images_are_served(client):
    assert client.get("/image/95?token=secret").mimetype == "image/jpeg"
    for file in Path("night").rglob("*.png"):
        shutil.copy("run/config.json", file)
    for path in ("image/0", "image/96", "image/-1", "image/../config.json", "static/page.js"):
        assert client.get(f"/{path}?token=secret").status_code == 404


@pytest.mark.parametrize(
    "body",
    [[], {"label": "red"}, {"row": "0", "label": "red"}, {"row": 0}, {"row": 0, "label": "7"}],
)
def test_malformed_annotation_is_refused(body, client):
    response = client.post("/answer?token=secret", json=body)
    assert response.status_code in (400, 404) and response.json["error"]
    assert not Path("run/answers.csv").exists()
