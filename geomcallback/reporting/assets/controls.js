// Draws the charts that are not folded away, and keeps them in step with the controls and with each other's zoom.
"use strict";

// Plotly's toolbar has a button that uploads the chart, so it stays off.
const PLOT_CONFIG = {
  displayModeBar: false,
  showSendToCloud: false,
  showTips: false,
  doubleClick: false,
  responsive: true,
};
const AXIS_PADDING = 0.015; // of the range, on each side

const report = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls");
const resetButton = document.getElementById("reset-zoom");
const runCheckboxes = [...controls.querySelectorAll("[name=run]")];
const drawnViews = new WeakMap();
let view;

const hasPositions = (run, unit) => run.tables.some((table) => table.x[unit] && !table.is_rolled_back);

function computeFullRange(view) {
  const isLog = view.scale === "log";
  const items = view.runs.flatMap((run) => [...listTables(run, view), ...run.episodes]);
  const positions = items.flatMap((item) => item.x[view.unit]);
  const values = isLog ? positions.filter((x) => x > 0).map(Math.log10) : positions;
  const [low, high] = values.length ? getExtent(values) : [0, 1];
  const padding = AXIS_PADDING * (high - low) || 1;
  return [low - padding, high + padding].map((x) => (isLog ? 10 ** x : x));
}

// `zoomedRange` is in steps or tokens. Without it, the charts show the whole of the selected runs.
function updateView(zoomedRange) {
  const { unit, scale, rolledBack } = controls.elements;
  const selectedRuns = report.runs.filter((_, index) => runCheckboxes[index].checked);
  const runs = selectedRuns.filter((run) => hasPositions(run, unit.value));
  view = { runs, unit: unit.value, scale: scale.value, showsRolledBack: Boolean(rolledBack?.checked), zoomedRange };
  view.range = zoomedRange ?? computeFullRange(view);
  resetButton.disabled = !zoomedRange;
  const omittedNames = selectedRuns.filter((run) => !runs.includes(run)).map((run) => run.name);
  document.getElementById("axis-note").textContent = [
    "Drag across a chart to zoom all of them.",
    runs.length === 1 ? `Shading: the stage.${runs[0].episodes.length ? " Vertical lines: onsets of faults." : ""}` : "",
    view.scale === "log" ? "Step 0 is not shown." : "",
    omittedNames.length ? `No ${view.unit} recorded for: ${omittedNames.join(", ")}.` : "",
  ].join(" ");
  drawPlots();
}

function buildFigure({ dataset }) {
  if (dataset.kind === "integrals") return buildIntegralFigure(report.runs[dataset.run]);
  if (dataset.kind === "timeline") return buildTimelineFigure(view, report.stage_colors);
  return buildMetricFigure(dataset, view, report.stage_colors);
}

function linkZoom(plot) {
  plot.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis.range"))) return;
    updateView(plot.layout.xaxis.range.map((x) => (view.scale === "log" ? 10 ** x : x)));
  });
  plot.on("plotly_doubleclick", () => updateView());
}

function drawPlots() {
  for (const plot of document.querySelectorAll(".plot")) {
    if (plot.closest("details:not([open])") || drawnViews.get(plot) === view) continue;
    const { data, layout } = buildFigure(plot);
    if (layout.height) plot.style.height = `${layout.height}px`;
    Plotly.react(plot, data, { ...layout, height: undefined }, PLOT_CONFIG);
    if (!drawnViews.has(plot) && plot.dataset.kind !== "integrals") linkZoom(plot);
    drawnViews.set(plot, view);
  }
}

controls.addEventListener("change", ({ target }) => {
  const { allRuns } = controls.elements;
  if (target === allRuns) runCheckboxes.forEach((checkbox) => (checkbox.checked = allRuns.checked));
  allRuns.checked = runCheckboxes.every((checkbox) => checkbox.checked);
  updateView(target.type === "radio" ? undefined : view.zoomedRange);
});
resetButton.addEventListener("click", () => updateView());
document.addEventListener("toggle", drawPlots, true);
controls.querySelector("[value=tokens]").disabled = !report.runs.some((run) => hasPositions(run, "tokens"));
updateView();
