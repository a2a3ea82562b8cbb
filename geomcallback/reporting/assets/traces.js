// Builds Plotly figures from the data of series.py and a view: {runs, unit, scale, range, showsRolledBack}.
"use strict";

const MAX_MARKER_COUNT = 60; // on one line
const MAX_BANDED_RUN_COUNT = 4;
const MIN_LOG_SCALE_RATIO = 30; // of a chart's largest value to its smallest, or to 1 if that is larger
const MIN_LABELLED_FRACTION = 0.1; // of the axis, for a stage's name to fit in its bar
const MAX_LABEL_LENGTH = 30;
const TIMELINE_ROW_HEIGHT = 22;
const SEVERITY_COLORS = { warning: "#d97706", critical: "#b91c1c" };
const MUTED_COLOR = "#9ca3af";

// Plotly interprets tags and entities in every label, and %{...} in hover templates.
const escapeText = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
const wrapText = (text) => (text.match(/.{1,70}(\s|$)|.{1,70}/gu) ?? []).map(escapeText).join("<br>");
const formatPosition = (view) => (view.unit === "steps" ? "step %{x:,}" : "%{x:.4~s} tokens");
const listTables = (run, view) =>
  run.tables.filter((table) => table.x[view.unit] && (view.showsRolledBack || !table.is_rolled_back));

function shortenLabel(text) {
  const characters = [...text];
  const half = MAX_LABEL_LENGTH / 2;
  if (characters.length <= MAX_LABEL_LENGTH) return text;
  return [...characters.slice(0, half), "…", ...characters.slice(1 - half)].join("");
}

// Step 0 has no position on a logarithmic axis, so a span from it starts at the left edge.
const getSpan = (item, view) => item.span[view.unit].map((x) => (view.scale === "log" && x <= 0 ? view.range[0] : x));

// Plotly would label every digit of a decade, and those labels overprint. "D2" labels 1, 2 and 5.
function getLogTickInterval([low, high]) {
  return high > 100 * low ? 1 : high > 4 * low ? "D2" : undefined;
}

function buildLayout(view) {
  return {
    margin: { l: 48, r: 12, t: 6, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11 },
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 40,
    hoverlabel: { align: "left" },
    xaxis: {
      type: view.scale,
      range: view.scale === "log" ? view.range.map(Math.log10) : [...view.range],
      dtick: view.scale === "log" ? getLogTickInterval(view.range) : undefined,
      title: { text: view.unit === "steps" ? "step" : "tokens", standoff: 2 },
      minorloglabels: "complete",
      zeroline: false,
    },
    yaxis: { fixedrange: true, zeroline: false, automargin: true, minorloglabels: "complete" },
  };
}

// The rows in the zoomed range and the nearest on each side of it, so that the y axis fits what is visible.
function selectRows(table, tag, view) {
  const x = table.x[view.unit];
  const gaps = new Set(table.gaps);
  const isDrawn = (row) => (table.columns[tag][row] !== null || gaps.has(row)) && (view.scale !== "log" || x[row] > 0);
  const rows = [...x.keys()].filter(isDrawn);
  return rows.filter((row, i) => x[rows[i + 1] ?? row] >= view.range[0] && x[rows[i - 1] ?? row] <= view.range[1]);
}

function buildBand(x, y, stderrs, color) {
  const segments = [[]];
  y.forEach((value, i) => (value === null || stderrs[i] === null ? segments.push([]) : segments.at(-1).push(i)));
  return {
    x: segments.flatMap((segment) => [...segment, ...segment.toReversed()].map((i) => x[i]).concat(null)),
    y: segments.flatMap((segment) => [
      ...segment.map((i) => y[i] + stderrs[i]),
      ...segment.toReversed().map((i) => y[i] - stderrs[i]),
      null,
    ]),
    mode: "none",
    fill: "toself",
    fillcolor: `${color}30`,
    hoverinfo: "skip",
  };
}

function buildTableTraces(run, table, { tag, stderrTag, baselineTag }, view) {
  const rows = selectRows(table, tag, view);
  const select = (column) => rows.map((row) => column?.[row] ?? null);
  const [x, y, stderrs] = [table.x[view.unit], table.columns[tag], table.columns[stderrTag]].map(select);
  const partialRows = select(/\/corr_dim(_wide)?$/.test(tag) ? table.partial_rows : null);
  const needsMarker = (i) => rows.length <= MAX_MARKER_COUNT || (y[i - 1] ?? y[i + 1] ?? null) === null;
  const sizes = rows.map((_, i) => (partialRows[i] ? 7 : needsMarker(i) ? 4 : 0));
  const name = wrapText(run.name) + (table.is_rolled_back ? " (rolled back)" : "");
  const formatDetails = (i) =>
    (stderrs[i] === null ? "" : ` ± ${stderrs[i].toPrecision(2)}`) + (partialRows[i] ? `, from ${partialRows[i]}` : "");
  const line = {
    x,
    y,
    name,
    meta: "line",
    mode: "lines",
    line: { color: run.color, width: 1.6, dash: table.is_rolled_back ? "dash" : "solid" },
    opacity: table.is_rolled_back ? 0.5 : 1,
    text: rows.map((_, i) => formatDetails(i)),
    hovertemplate: `<b>${name}</b><br>${formatPosition(view)}: %{y:.4~g}%{text}<extra></extra>`,
  };
  const marked = [...sizes.keys()].filter((i) => sizes[i] && y[i] !== null);
  const markers = {
    x: marked.map((i) => x[i]),
    y: marked.map((i) => y[i]),
    mode: "markers",
    marker: {
      color: run.color,
      opacity: line.opacity,
      size: marked.map((i) => sizes[i]),
      symbol: marked.map((i) => (partialRows[i] ? "circle-open" : "circle")),
      line: { width: marked.map((i) => (partialRows[i] ? 1 : 0)) },
    },
    hoverinfo: "skip",
  };
  const hasBand = table.columns[stderrTag] && view.runs.length <= MAX_BANDED_RUN_COUNT && !table.is_rolled_back;
  const baseline = table.columns[baselineTag] && {
    ...line,
    y: select(table.columns[baselineTag]),
    line: { color: run.color, width: 1, dash: "dot" },
    hovertemplate: `<b>${name}</b><br>${formatPosition(view)}: %{y:.4~g} when shuffled<extra></extra>`,
  };
  return [hasBand && buildBand(x, y, stderrs, run.color), baseline, line, marked.length && markers].filter(Boolean);
}

// With one run in view, its stages lie behind the dimension, and a line marks the onset of each fault.
function buildShapes(tag, view, stageColors) {
  if (view.runs.length !== 1) return [];
  const [run] = view.runs;
  const fullHeight = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  const stages = (tag === "geom/corr_dim" ? run.stages : []).map((stage) => {
    const [x0, x1] = getSpan(stage, view);
    const fillcolor = stageColors[stage.name];
    return { ...fullHeight, type: "rect", x0, x1, fillcolor, opacity: 0.3, line: { width: 0 } };
  });
  const episodes = run.episodes.filter((episode) => view.showsRolledBack || episode.status !== "rolled back");
  const onsets = episodes.map((episode) => {
    const [x] = getSpan(episode, view);
    const line = { color: SEVERITY_COLORS[episode.severity], width: 1, dash: "dot" };
    return { ...fullHeight, type: "line", x0: x, x1: x, line };
  });
  return [...stages, ...onsets];
}

function buildMetricFigure(tags, view, stageColors) {
  const data = view.runs.flatMap((run) =>
    listTables(run, view)
      .filter((table) => tags.tag in table.columns)
      .flatMap((table) => buildTableTraces(run, table, tags, view)),
  );
  const values = data.flatMap((trace) => trace.y).filter((value) => value !== null);
  const [low, high] = getExtent(values);
  const layout = buildLayout(view);
  layout.yaxis.type = low > 0 && high > MIN_LOG_SCALE_RATIO * Math.max(low, 1) ? "log" : "linear";
  if (layout.yaxis.type === "log" && high < 100 * low) layout.yaxis.dtick = "D2";
  layout.shapes = buildShapes(tags.tag, view, stageColors);
  if (!values.length) {
    layout.annotations = [{ text: "Not measured", xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false }];
    layout.yaxis.visible = false;
  }
  return { data, layout };
}

function getExtent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

// One row for each run's stages and one for each episode, so that no two alerts share a position.
function buildTimelineFigure(view, stageColors) {
  const labels = [];
  const data = [];
  const bars = [];
  const formatSpan = (item) => `${view.unit} ${item.span[view.unit].map((x) => x.toLocaleString("en")).join(" to ")}`;
  for (const run of view.runs) {
    const name = `<b>${wrapText(run.name)}</b>`;
    const y = labels.push(`<b>${escapeText(shortenLabel(run.name))}</b> <span style="color:${run.color}">■</span>`) - 1;
    for (const stage of run.stages) {
      const [start, end] = getSpan(stage, view).map((x) => Math.min(Math.max(x, view.range[0]), view.range[1]));
      if (start < end) bars.push({ y, start, end, stage, hover: `${name}<br>${stage.name}: ${formatSpan(stage)}` });
    }
    for (const episode of run.episodes) {
      const suffix = episode.status === "rolled back" ? " (rolled back)" : "";
      const row = labels.push(escapeText(shortenLabel(episode.name)) + suffix) - 1;
      const getColor = ({ severity }) => (suffix ? MUTED_COLOR : SEVERITY_COLORS[severity]);
      const line = { color: getColor(episode), width: 3, dash: suffix ? "dot" : "solid" };
      data.push({ x: getSpan(episode, view), y: [row, row], mode: "lines", line, hoverinfo: "skip" });
      data.push({
        x: episode.x[view.unit].map((x) => (view.scale === "log" && x <= 0 ? view.range[0] : x)),
        y: episode.alerts.map((_, i) => row + 0.4 * (i - (episode.alerts.length - 1) / 2)),
        meta: "alerts",
        mode: "markers",
        marker: { symbol: "triangle-up", size: 12, color: episode.alerts.map(getColor) },
        text: episode.alerts.map((alert) => `${alert.severity}, ${episode.status}<br>${wrapText(alert.message)}`),
        hovertemplate: `${name}<br>${escapeText(episode.name)} at ${formatPosition(view)}: %{text}<extra></extra>`,
      });
    }
  }
  const getWidth = ([start, end]) => (view.scale === "log" ? Math.log(end / start) : end - start);
  const minLabelledWidth = MIN_LABELLED_FRACTION * getWidth(view.range);
  data.unshift({
    type: "bar",
    orientation: "h",
    width: 0.8,
    y: bars.map((bar) => bar.y),
    base: bars.map((bar) => bar.start),
    x: bars.map((bar) => bar.end - bar.start),
    marker: { color: bars.map((bar) => stageColors[bar.stage.name]) },
    text: bars.map((bar) => (getWidth([bar.start, bar.end]) > minLabelledWidth ? bar.stage.name : "")),
    constraintext: "none",
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    hovertext: bars.map((bar) => bar.hover),
    hoverinfo: "text",
  });
  const layout = { ...buildLayout(view), barmode: "overlay" };
  layout.height = TIMELINE_ROW_HEIGHT * Math.max(labels.length, 1) + layout.margin.t + layout.margin.b;
  const rows = { tickvals: [...labels.keys()], ticktext: labels, range: [labels.length - 0.5, -0.5], showgrid: false };
  Object.assign(layout.yaxis, rows);
  return { data, layout };
}

function buildIntegralFigure(run) {
  const data = run.integrals.flatMap(({ step, curve, fit }, index) => {
    const color = `hsl(${270 - (220 * index) / Math.max(run.integrals.length - 1, 1)}, 65%, 45%)`;
    const name = `step ${step.toLocaleString("en")}`;
    const hovertemplate = `${name}: %{y:.3~g} within %{x:.3~g}<extra></extra>`;
    const common = { name, legendgroup: name, mode: "lines", hovertemplate };
    return [
      { ...common, ...curve, line: { color, width: 1 } },
      { ...common, ...fit, line: { color, width: 4 }, showlegend: false },
    ];
  });
  const layout = {
    margin: { l: 60, r: 12, t: 6, b: 40 },
    xaxis: { type: "log", title: { text: "radius" }, dtick: "D2", minorloglabels: "complete" },
    yaxis: { type: "log", title: { text: "fraction of pairs" }, dtick: 1, exponentformat: "power" },
  };
  return { data, layout };
}
