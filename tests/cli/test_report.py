"""`anger report`, and the page in a real browser."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from anger.data.manifest import read_manifests
from anger.inference.result_file import build_record, identify_source
from anger.reporting.suggestions import compute_inclusion_probabilities, suggest_turns
from tests.cli.conftest import UNSAFE_NAME
from tests.helpers import read_csv, run_cli_in_process

# Browsers play neither a headerless file nor GSM.
NAMES = ['=a,"b" <img src=x onerror=alert(1)>.sln', "gsm.wav", os.fsdecode(b"\xff\\\x1b.wav")]
TURN_COUNT = 8
LEFT, UP, RIGHT, DOWN = "\ue012\ue013\ue014\ue015"


def write_results(directory, names):
    """Write a recording per name, and results in which only the last has flagged turns."""
    lines = []
    for name in names:
        index, path = NAMES.index(name), directory / name
        samples = np.random.default_rng(index).uniform(-0.1, 0.1, 8000 * 2 * TURN_COUNT)
        with path.open("wb") as file:
            audio_format = [("PCM_16", None, "RAW"), ("GSM610", None, "WAV"), ("ULAW", None, "WAV")]
            soundfile.write(file, samples, 8000, *audio_format[index])
        scores = [3 * index - 4 - turn_index / 2 for turn_index in range(TURN_COUNT)]
        turns = [
            {"channel": 1, "start": 2 * i + 0.5, "end": 2 * i + 0.8, "score": s, "angry": s > 0}
            for i, s in enumerate(scores)
        ]
        verdict = {"score": scores[0], "angry": scores[0] > 0}
        result = {"path": name, "status": "ok", "channels": [{"channel": 1} | verdict]} | verdict
        if name == "gsm.wav":
            result["speakers"] = [{"speaker": number} | verdict for number in (1, 2)]
            turns = [t | {"speaker": 1 + i % 2, "label": "bored"} for i, t in enumerate(turns)]
        source = identify_source(str(path))
        lines.append(json.dumps(build_record(result | {"turns": turns}, "m", 0.0, "", source)))
    (directory / "results.jsonl").write_text("\n".join(lines) + "\n")
    return directory / "results.jsonl"


def build_page(directory, names=NAMES):
    page = directory / "calls.html"
    run_cli_in_process("report", write_results(directory, names), "--output", page, "--overwrite")
    return page


class Browser:
    def __init__(self, driver, download_directory):
        self.driver, self.download_directory = driver, download_directory

    def open_page(self, page):
        self.driver.get(page.as_uri())

    def find_elements(self, selector):
        return self.driver.find_elements("css selector", selector)

    def click_element(self, selector):
        self.find_elements(selector)[0].click()

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def press_keys(self, keys):
        self.driver.switch_to.active_element.send_keys(keys)

    def wait_until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def wait_for_playback(self):
        """Return the last time range of the current recording that was played to its end."""
        script = """const {paused, played} = document.querySelector("audio"), i = played.length - 1;
            return paused && i >= 0 && [played.start(i), played.end(i)]"""
        return self.wait_until(lambda: self.driver.execute_script(script))

    def export_marks(self):
        path = self.download_directory / "labelled.csv"
        path.unlink(missing_ok=True)
        self.click_element("#export")
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        return path


@pytest.fixture(scope="module")
def browser_session(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    directory, options = tmp_path_factory.mktemp("browser"), webdriver.ChromeOptions()
    options.binary_location = chromium
    options.add_experimental_option("prefs", {"download.default_directory": str(directory)})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync mute-audio window-size=1000,800"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in [*flags.split(), f"user-data-dir={directory / 'profile'}"]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield Browser(session, directory)


@pytest.fixture
def browser(browser_session):
    yield browser_session
    browser_session.driver.execute_script("localStorage.clear()")
    log = browser_session.driver.get_log("browser")
    assert not [entry for entry in log if entry["source"] == "javascript"]


def test_page_lists_filters_sorts_and_plays_calls(browser, tmp_path):
    browser.open_page(build_page(tmp_path))
    assert browser.get_texts("h2") == [r"\udcff\\x1b.wav", "gsm.wav", NAMES[0]]
    assert not browser.find_elements("img")
    assert not browser.driver.execute_script("return performance.getEntriesByType('resource')")
    parties = browser.get_texts("section .secondary")
    assert parties == ["channel 1", "speaker 1", "speaker 2", "channel 1"]
    browser.find_elements(".turn")[3].click()
    start, end = browser.wait_for_playback()
    assert start == pytest.approx(6.4, abs=0.01) and 6.9 <= end < 8.4
    browser.press_keys("c")
    assert browser.driver.execute_script("return [player.start, player.end]") == [1.5, 9.8]
    for expected in ("gsm.wav, speaker 1, 0:00 to 0:00: bored -1.0", "not angry -4.0"):
        browser.press_keys(DOWN)
        assert browser.get_texts("#selection")[0].endswith(expected)
        assert browser.wait_for_playback()[0] == pytest.approx(0.4, abs=0.01)
    browser.click_element("#order [value=lowest]")
    browser.click_element("#filter [value=unflagged]")
    assert browser.get_texts("h2") == NAMES[:2]
    browser.find_elements("#search")[0].send_keys("GSM.wa")
    assert browser.get_texts("h2") == ["gsm.wav"]
    assert browser.get_texts("#mark-count") == ["0 marked, 0 angry"]


def test_marks_survive_rebuild_and_export_from_any_directory(browser, tmp_path):
    browser.open_page(build_page(tmp_path, NAMES[2:]))
    browser.press_keys(f"{RIGHT}anua{LEFT}x{RIGHT}n")
    browser.open_page(build_page(tmp_path))
    assert browser.get_texts("#mark-count") == ["3 marked, 1 angry"]
    browser.press_keys(f"{DOWN}{DOWN}{DOWN}a")
    utterances = read_manifests(browser.export_marks())
    assert [(u.path, u.start, u.end, u.channel, u.angry) for u in utterances] == [
        (tmp_path / NAMES[2], 0.5, 0.8, 1, True),
        (tmp_path / NAMES[2], 2.5, 2.8, 1, False),
        (tmp_path / NAMES[2], 8.5, 8.8, 1, False),
        (tmp_path / NAMES[0], 0.5, 0.8, 1, True),
    ]
    assert len({u.dialog for u in utterances}) == 2


def test_export_gives_probabilities_to_suggested_prefix_only(browser, tmp_path):
    browser.open_page(build_page(tmp_path))
    suggestions = browser.driver.execute_script(
        "return page.suggestions.map(s => [s.turn.score, s.turn.start, s.size, s.cutoff])"
    )
    browser.click_element("#show-suggestions")
    browser.press_keys("anunn" + DOWN * 9 + "a")
    expected = {(s, t): min(1, size / suggestions[4][3]) for s, t, size, _ in suggestions[:5]}
    del expected[tuple(suggestions[2][:2])]
    expected[tuple(suggestions[14][:2])] = 0
    for names in (NAMES, NAMES[1:]):  # a later page keeps the probabilities of this one
        browser.open_page(build_page(tmp_path, names))
        actual = {
            (float(row["score"]), float(row["start"])): float(row["inclusion_probability"] or 0)
            for row in read_csv(browser.export_marks())
        }
        if names == NAMES:
            assert actual == pytest.approx(expected, rel=1e-5)
        assert all(value >= expected[key] * (1 - 1e-5) for key, value in actual.items())


def test_audio_beyond_page_limit_plays_after_page_is_moved(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("anger.reporting.calls_report.MAX_EMBEDDED_BYTES", 0)
    page, directory = build_page(tmp_path), tmp_path / "calls.html.audio"
    (tmp_path / "moved").mkdir()
    page = page.rename(tmp_path / "moved/calls.html")
    for destination in (directory, tmp_path / "moved/calls.html.audio"):
        directory = directory.rename(destination)
        browser.open_page(page)
        browser.press_keys(RIGHT * 2)
        assert browser.wait_for_playback()[0] == pytest.approx(2.4, abs=0.01)
    directory.rename(tmp_path / "lost")
    browser.press_keys(DOWN)
    assert "calls.html.audio" in browser.wait_until(lambda: browser.get_texts("#error")[0])


def test_rebuild_reuses_stored_audio_and_deletes_only_unused_audio(tmp_path, monkeypatch):
    monkeypatch.setattr("anger.reporting.calls_report.MAX_EMBEDDED_BYTES", 0)
    expected = build_page(tmp_path).read_bytes()
    (notes := tmp_path / "calls.html.audio/notes.json").touch()
    monkeypatch.setattr("anger.reporting.calls_report.encode_recording", None)
    assert build_page(tmp_path).read_bytes() == expected
    build_page(tmp_path, NAMES[:1])
    assert notes.exists() and len(list(notes.parent.iterdir())) == 3


def test_report_equals_detect_report_from_any_directory(run_command, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(calls)
    names = [UNSAFE_NAME, "broken.wav", "silent.wav"]
    for options in ([], ["--output", tmp_path / "r.jsonl"]):
        page = tmp_path / f"{len(options)}.html"
        run_command("detect", *names, *options, "--report", page, status=1)
    monkeypatch.chdir(tmp_path)
    run_cli_in_process("report", "r.jsonl", "--output", "report.html")
    assert len({path.read_text() for path in tmp_path.glob("*.html")}) == 1
    assert page.read_text().count('id="audio-') == 1


def test_report_finds_moved_recordings_and_notes_changed_ones(tmp_path):
    (tmp_path / "old").mkdir()
    write_results(tmp_path / "old", NAMES)
    directory = (tmp_path / "old").rename(tmp_path / "new")
    (directory / NAMES[0]).write_bytes(bytes(9999))
    (directory / NAMES[2]).unlink()
    run_cli_in_process("report", directory / "results.jsonl", "--output", tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text()
    assert text.count("could not be read again") == 2
    assert json.dumps(str(directory / "gsm.wav")) in text


@pytest.mark.parametrize(
    ("results", "page", "message"),
    [
        ("absent.jsonl", "a.html", "No such file"),
        ("gsm.wav", "a.html", "not written by"),
        ("results.jsonl", "results.jsonl", "HTML file name"),
        ("results.jsonl", "calls.html", "exists"),
    ],
)
def test_report_rejects_invalid_paths(tmp_path, monkeypatch, results, page, message):
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path, ["gsm.wav"])
    Path("calls.html").touch()
    with pytest.raises(SystemExit, match=message):
        run_cli_in_process("report", results, "--output", page)


def test_weighted_suggestions_estimate_totals_without_bias():
    scores, estimates = np.linspace(-3, 3, 60), []
    for seed in range(300):
        sample = suggest_turns(scores, [(seed, index) for index in range(60)], 15)
        is_high = scores[[suggestion.position for suggestion in sample]] > 2
        weights = 1 / compute_inclusion_probabilities(sample)
        estimates.append([weights[is_high].sum(), weights[~is_high].sum(), is_high.mean()])
    high_total, low_total, high_fraction = np.mean(estimates, axis=0)
    assert (high_total, low_total) == pytest.approx((10, 50), rel=0.05)
    assert high_fraction > 1.5 * 10 / 60
