"""The report and TensorBoard in Chromium."""

import re
from itertools import pairwise
from operator import itemgetter

import pytest

from geomcallback.history.records import Failure, Stage
from geomcallback.reporting.page import write_report
from geomcallback.sinks.base import SinkContext, Update
from geomcallback.sinks.tensorboard import TensorBoardSink
from tests.reporting.browser import VIEWPORT, launch_chromium, open_custom_scalars, serve_tensorboard, wait_for_charts
from tests.reporting.histories import (
    MARKUP,
    STORED_DIRECTORY,
    TOKENS_PER_STEP,
    build_alert,
    build_history,
    build_probe,
    generate_entries,
    save_history,
    save_rolled_back_run,
    save_run,
)

pytestmark = pytest.mark.browser

DIMENSION, TRAINING_LOSS = '[data-tag="geom/corr_dim"]', '[data-tag="geom_health/training_loss"]'


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page(viewport=VIEWPORT) as page:
        page.set_default_timeout(120_000)  # milliseconds
        yield page


@pytest.fixture
def open_report(page, tmp_path):
    """Return a function that opens a report. Afterwards, check that it made no request and raised no error."""
    path, requests, errors = tmp_path / "report.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)

    def open_runs(*runs):
        write_report(runs, path)
        page.goto(path.as_uri())
        wait_for_charts(page)

    yield open_runs
    assert requests == [path.as_uri()] and errors == []


def get_lines(page, selector):
    return page.locator(selector).evaluate("plot => plot.data.filter(trace => trace.meta === 'line')")


def get_x_axes(page):
    return page.evaluate(
        "[...document.querySelectorAll('.plot[data-tag], #timeline')].flatMap(p => p.layout?.xaxis ?? [])"
    )


def hover_over(page, marker):
    marker.scroll_into_view_if_needed()
    marker.hover(force=True)
    label = page.locator(".hovertext")
    label.wait_for()
    return label.text_content()


def unfold_sections(page):
    for summary in page.locator("summary").all():
        summary.click()
    page.wait_for_function("() => [...document.querySelectorAll('.plot')].every(plot => plot.layout)")


def test_first_screen_has_verdict_dimension_and_loss(page, open_report, tmp_path):
    open_report(save_run(tmp_path / "healthy", seed=5), save_run(tmp_path / "failed", collapse_step=700))
    boxes = [page.locator(selector).first.bounding_box() for selector in (".verdict", DIMENSION, TRAINING_LOSS)]
    assert all(box["y"] + box["height"] < VIEWPORT["height"] for box in boxes)
    assert boxes[0]["y"] < boxes[1]["y"] == pytest.approx(boxes[2]["y"], abs=10)
    assert "Collapse since step 700" in page.locator(".verdict").first.inner_text()
    assert re.fullmatch(
        r"failedstep 1,000: 2\.\d+ ± 0\.04\d", hover_over(page, page.locator(f"{DIMENSION} .point").last)
    )
    assert page.locator("#timeline .bartext").all_text_contents().count("compression") == 2
    assert "interrupted" in page.locator("#timeline .bartext").all_text_contents()


@pytest.mark.parametrize("scale", ["Linear", "Logarithmic"])
def test_zoom_is_linked_and_resets(page, open_report, tmp_path, scale):
    open_report(save_run(tmp_path / "run", collapse_step=700))
    page.get_by_label(scale).check()
    full_range = get_x_axes(page)[0]["range"]
    box = page.locator(DIMENSION).bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 100, steps=4)
    page.mouse.up()
    page.locator("#reset-zoom:enabled").wait_for()
    unfold_sections(page)
    axes = get_x_axes(page)
    low, high = axes[0]["range"]
    assert 0.15 < (high - low) / (full_range[1] - full_range[0]) < 0.3
    assert len(axes) > 20 and all(axis["range"] == pytest.approx([low, high]) for axis in axes)
    page.locator(DIMENSION).dblclick()
    page.locator("#reset-zoom:disabled").wait_for()
    assert all(axis["range"] == pytest.approx(full_range) for axis in get_x_axes(page))


def test_controls_change_axis_and_runs(page, open_report, tmp_path):
    open_report(save_rolled_back_run(tmp_path / "resumed"), STORED_DIRECTORY / "history-1.jsonl")
    assert len(get_lines(page, DIMENSION)) == 2
    page.get_by_label("Tokens").check()
    page.get_by_label("Logarithmic").check()
    assert {(axis["type"], axis["title"]["text"]) for axis in get_x_axes(page)} == {("log", "tokens")}
    (line,) = get_lines(page, TRAINING_LOSS)
    assert line["x"] == [step * TOKENS_PER_STEP for step in range(50, 1001, 50)]
    assert re.search("No tokens recorded for: .*history-1", page.locator("#axis-note").inner_text())
    assert "collapse (rolled back)" in page.locator("#timeline .ytick").all_text_contents()
    page.get_by_label("Show rolled-back steps").check()
    assert [line["name"].endswith("(rolled back)") for line in get_lines(page, DIMENSION)] == [False, True]
    page.get_by_label("All runs").uncheck()
    assert get_lines(page, DIMENSION) == []


def test_alerts_at_one_step_do_not_overprint(page, open_report, tmp_path):
    alerts = [build_alert(kind, 1000, since=900) for kind in ("collapse", "overfitting", "degeneration")]
    runs = [save_history(tmp_path / name, build_history(*generate_entries(), *alerts, curve=name)) for name in "ab"]
    open_report(*runs)
    for selector in ("#timeline .point path, #timeline path.point", "#timeline .ytick text"):
        boxes = [element.bounding_box() for element in page.locator(selector).all()]
        extents = sorted({(box["y"], box["y"] + box["height"]) for box in boxes})
        assert len(extents) == 8  # two bars of stages and six alerts
        assert all(upper[1] <= lower[0] for upper, lower in pairwise(extents))


def test_users_text_stays_text(page, open_report, tmp_path):
    name = "<i>&lt;%{x}$a$"
    measures = {f"geom/{MARKUP}/corr_dim": 5.0, f"{MARKUP}/{MARKUP}": 1.0}
    probe = build_probe(1050, measures=measures, samples=((MARKUP, MARKUP + "\udc80"),), alert_level=2)
    alert = build_alert(name, 1050, message=MARKUP, action=MARKUP, checkpoint=MARKUP)
    entries = [*generate_entries(excerpt=MARKUP), probe, alert, Failure(step=1050, message=MARKUP)]
    open_report(save_history(tmp_path / name, build_history(*entries)))
    unfold_sections(page)
    assert page.locator("img, i").count() == 0 and page.locator("b", has_text=re.compile("^x$")).count() == 0
    assert page.locator(".verdict").inner_text().count(MARKUP) == 3
    assert page.locator("#timeline .ytick").all_text_contents() == [f"{name} ■", name]
    assert hover_over(page, page.locator(f"{DIMENSION} .point").nth(5)).startswith(f"{name}step 250:")
    page.mouse.move(0, 0)
    page.locator(".hovertext").wait_for(state="detached")
    assert MARKUP in hover_over(page, page.locator("#timeline path.point"))
    assert MARKUP in page.locator("summary", has_text="Set ").first.inner_text()


def test_tensorboard_shows_dimension_first_and_stage_unsmoothed(page, tmp_path):
    stages = [Stage.COMPRESSION] * 98 + [Stage.CAPACITY_BOUNDARY, Stage.UNDETERMINED]  # the last two are outliers
    run_history = build_history()
    sink = TensorBoardSink(SinkContext(directory=str(tmp_path), run_history=run_history))
    for step, stage in enumerate(stages):
        run_history.add(build_probe(step, stage=stage))
        sink.write(Update(step=step, probe=run_history.history[-1]))
    sink.close()
    with serve_tensorboard(tmp_path) as url:
        cards = open_custom_scalars(page, url).all()
        cards.sort(key=lambda card: itemgetter("y", "x")(card.bounding_box()))
        titles = [card.locator("tf-card-heading .name").text_content() for card in cards]
        assert [title.split()[0] for title in titles] == ["Correlation", "Stage:", "Alert", "Perplexity"]
        assert page.locator("tf-smoothing-input input").last.input_value() == "0.6"
        line = cards[1].locator(".line-plot path[d^=M]").first
        heights = [float(y) for y in re.findall(r",(-?[\d.]+)", line.get_attribute("d"))]
        plot_height = cards[1].locator(".line-plot").first.bounding_box()["height"]
        assert len(set(heights)) == 3 and all(0 <= height <= plot_height for height in heights)
