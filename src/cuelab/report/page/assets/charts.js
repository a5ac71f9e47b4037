// Charts, in Okabe and Ito's colours. Shapes differ too, so that colour is never the only sign.
// A chart is laid out for the width that it has, and again when that changes.

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
const SHAPES = ["circle", "diamond", "square", "triangle-up", "x", "star", "triangle-down"];
const DASHES = ["dot", "dash", "dashdot"];
const LEVEL_COLOUR = "#8b9098";
const LIGHT = { ink: "#3c4046", rule: "#e6e3dc" };
const DARK = { ink: "#c9cdd2", rule: "#343a42" };
const CHARACTER_WIDTH = 7; // pixels, and so are the next four
const LINE_HEIGHT = 16;
const TICK_WIDTH = 48;
const NARROW = 520;
const SAVED_WIDTH = 800;
const MOST_MARKERS = 12; // points of a line, beyond which its intervals become a band

// Plotly reads some tags in its labels.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function linesOf(text, length) {
  const wholeWords = new RegExp(`.{1,${length}}(?: |$)|.{1,${length}}`, "gsu");
  return text.match(wholeWords) ?? [""];
}

function wrapped(text, length) {
  return linesOf(text, length).map(plain).join("<br>");
}

function allPoints(block) {
  return block.series.flatMap((series) => series.points);
}

function namesOf(block) {
  return [...new Set(allPoints(block).map((point) => point.x))];
}

function nameLength(block, width) {
  if (block.style === "bars") return Math.min(40, Math.floor((0.38 * width) / CHARACTER_WIDTH));
  return Math.max(12, Math.floor((0.7 * width) / namesOf(block).length / CHARACTER_WIDTH));
}

// A difference between shares is drawn in percentage points.
function scaled(axis, value) {
  return axis.kind === "points" ? 100 * value : value;
}

// Names are drawn at their places in the list, so that two which wrap alike stay apart.
function positions(block, points) {
  if (block.x.kind !== "names") return points.map((point) => scaled(block.x, point.x));
  const names = namesOf(block);
  return points.map((point) => names.indexOf(point.x));
}

// The legend stands over the plot, which bars share with their names.
function legendWidth(block, width) {
  return block.style === "bars" ? 0.5 * width : width - 70;
}

function legendLength(block, width) {
  return Math.max(12, Math.floor((legendWidth(block, width) - 45) / CHARACTER_WIDTH));
}

function legendHeight(block, width) {
  const named = [...block.levels];
  if (block.series.length > 1) named.push(...block.series.filter(({ points }) => points.length));
  const lines = named.map(({ name }) => linesOf(name, legendLength(block, width)));
  const widest = Math.max(0, ...lines.flat().map((line) => 45 + line.length * CHARACTER_WIDTH));
  const rows = Math.ceil(named.length / Math.max(1, Math.floor(legendWidth(block, width) / widest)));
  return rows * (4 + LINE_HEIGHT * Math.max(0, ...lines.map((own) => own.length)));
}

function heightOf(block, width) {
  const legend = legendHeight(block, width);
  if (block.style !== "bars") return legend + (block.half || width < NARROW ? 270 : 360);
  const names = namesOf(block);
  const lines = Math.max(...names.map((name) => linesOf(name, nameLength(block, width)).length));
  const row = Math.max(lines * LINE_HEIGHT, block.series.length * 18) + 12;
  return legend + 70 + names.length * row;
}

// Roughly where each scattered point will be, in pixels from the plot's lower left corner.
function pixelsOf(block, plotWidth, plotHeight) {
  const points = allPoints(block);
  const across = (point) => (block.x.log ? Math.log10(point.x) : point.x);
  const [left, right] = block.x.log ? logRange(block) : [Math.min(...points.map(across)), Math.max(...points.map(across))];
  const span = right - left || 1;
  const top = Math.max(...[...points, ...block.levels].map(({ value, interval }) => interval?.[1] ?? value)) || 1;
  const pixels = (point) => ({ x: ((across(point) - left) / span) * plotWidth, y: (point.value / top) * plotHeight });
  return new Map(points.map((point) => [point, pixels(point)]));
}

function overlap(a, b) {
  return a.left < b.right && b.left < a.right && a.bottom < b.top && b.bottom < a.top;
}

// Where each point's label goes. One that would cover another label or point is left out: its
// point still has it when hovered over, and under Data.
function labelPlaces(block, width, height) {
  const plotWidth = 0.95 * (width - 80);
  const pixels = pixelsOf(block, plotWidth, 0.9 * (height - legendHeight(block, width) - 70));
  const taken = [...pixels.values()].map(({ x, y }) => ({ left: x - 4, right: x + 4, bottom: y - 4, top: y + 4 }));
  const places = new Map();
  for (const point of allPoints(block).toSorted((a, b) => b.value - a.value)) {
    const { x, y } = pixels.get(point);
    const length = point.label.length * CHARACTER_WIDTH;
    const corners = {
      "top right": [x + 5, y + 2],
      "top left": [x - 5 - length, y + 2],
      "bottom right": [x + 5, y - 2 - LINE_HEIGHT],
      "bottom left": [x - 5 - length, y - 2 - LINE_HEIGHT],
    };
    for (const [place, [left, bottom]] of Object.entries(corners)) {
      const box = { left, right: left + length, bottom, top: bottom + LINE_HEIGHT };
      const isInside = left >= 0 && bottom >= 0 && box.right <= plotWidth + 15;
      if (!isInside || taken.some((other) => overlap(box, other))) continue;
      taken.push(box);
      places.set(point, place);
      break;
    }
  }
  return places;
}

function errorBars(block, points, colour) {
  const reach = (side) =>
    points.map(({ value, interval }) => (interval ? scaled(block.y, Math.abs(interval[side] - value)) : 0));
  return {
    visible: points.some((point) => point.interval),
    array: reach(1),
    arrayminus: reach(0),
    color: colour,
    thickness: 1.2,
    width: block.style === "points" ? 0 : 3,
  };
}

function band(block, points, colour) {
  const x = positions(block, points);
  const edge = (side) => points.map((point) => scaled(block.y, point.interval?.[side] ?? point.value));
  return {
    x: [...x, ...x.toReversed()],
    y: [...edge(0), ...edge(1).toReversed()],
    mode: "none",
    fill: "toself",
    fillcolor: `${colour}33`,
    hoverinfo: "skip",
    showlegend: false,
  };
}

// Lines over the same names stand a little apart, so that no interval hides another.
function dodge({ style, x, series }, index) {
  if (style !== "lines" || x.kind !== "names") return 0;
  return (index - (series.length - 1) / 2) * Math.min(0.04, 0.5 / series.length);
}

function seriesTraces(block, index, { theme, width, labels }) {
  const { name, points } = block.series[index];
  if (!points.length) return []; // but it keeps its colour, from chart to chart
  const colour = COLOURS[index % COLOURS.length];
  const places = positions(block, points).map((place) => place + dodge(block, index));
  const values = points.map((point) => scaled(block.y, point.value));
  const trace = {
    name: wrapped(name, legendLength(block, width)),
    showlegend: block.series.length > 1,
    customdata: points.map((_, number) => [index, number]),
    hovertext: points.map((point) => plain(`${point.label || name}, ${point.xText}: ${point.text}`)),
    hoverinfo: "text",
    cliponaxis: false,
    marker: { color: colour, size: 8, symbol: SHAPES[index % SHAPES.length] },
  };
  if (block.style === "bars") {
    return [{ ...trace, type: "bar", orientation: "h", x: values, y: places, error_x: errorBars(block, points, theme.ink) }];
  }
  Object.assign(trace, { x: places, y: values, error_y: errorBars(block, points, `${colour}88`) });
  if (block.style === "points") {
    const text = points.map((point) => (labels.has(point) ? plain(point.label) : ""));
    const textposition = points.map((point) => labels.get(point) ?? "top right");
    return [{ ...trace, mode: "markers+text", text, textposition }];
  }
  trace.line = { color: colour, width: 2 };
  if (points.length <= MOST_MARKERS) return [{ ...trace, mode: "lines+markers" }];
  const line = { ...trace, mode: "lines", error_y: { visible: false } };
  if (!points.some((point) => point.interval)) return [line];
  return [band(block, points, colour), line];
}

// A level is a line across the chart, over a band for its interval. The legend names it.
function levelShapes(block, width) {
  const between = (low, high) => {
    const [from, to] = [scaled(block.y, low), scaled(block.y, high)];
    if (block.style === "bars") return { yref: "paper", y0: 0, y1: 1, x0: from, x1: to };
    return { xref: "paper", x0: 0, x1: 1, y0: from, y1: to };
  };
  const shapes = [];
  block.levels.forEach(({ name, value, interval }, index) => {
    if (interval) {
      shapes.push({ ...between(...interval), type: "rect", layer: "below", fillcolor: `${LEVEL_COLOUR}1f`, line: { width: 0 } });
    }
    const line = { color: LEVEL_COLOUR, width: 1.5, dash: DASHES[index % DASHES.length] };
    const inLegend = { name: wrapped(name, legendLength(block, width)), showlegend: true };
    shapes.push({ ...between(value, value), ...inLegend, type: "line", line });
  });
  return shapes;
}

function plotAxis({ title, kind }, theme, length) {
  return {
    title: { text: wrapped(title, Math.floor(length / 8)), standoff: 8 },
    tickformat: kind === "share" ? "~%" : "",
    gridcolor: theme.rule,
    zerolinecolor: theme.rule,
    automargin: true,
    fixedrange: true,
  };
}

// In powers of ten, and never so short that it could hold fewer than two ticks.
function logRange(block) {
  const powers = allPoints(block).map((point) => Math.log10(point.x));
  const [low, high] = [Math.min(...powers), Math.max(...powers)];
  const margin = Math.max(0.07 * (high - low), (0.75 - (high - low)) / 2);
  return [low - margin, high + margin];
}

// At 1, 2 and 5 times each power of ten, or as many of the powers alone as there is room for.
function logTicks([low, high], width) {
  const pixelsForAPower = (width - 80) / (high - low);
  const multiples = 0.3 * pixelsForAPower > TICK_WIDTH ? [1, 2, 5] : [1];
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power += Math.ceil(TICK_WIDTH / pixelsForAPower)) {
    ticks.push(...multiples.map((multiple) => multiple * 10 ** power));
  }
  return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
}

// The axis of each point's x, which for bars runs down the page.
function placeAxis(block, theme, width) {
  const axis = { ...plotAxis(block.x, theme, width), showgrid: false, zeroline: false, ticklabelstandoff: 5 };
  if (block.x.kind === "names") {
    const names = namesOf(block);
    const every = block.style === "bars" ? 1 : Math.ceil((names.length * 30) / width);
    axis.tickvals = names.map((_, place) => place).filter((place) => place % every === 0);
    axis.ticktext = axis.tickvals.map((place) => wrapped(names[place], nameLength(block, width)));
    axis.range = [-0.5, names.length - 0.5];
    if (block.style === "bars") axis.range.reverse();
  } else if (block.x.log) {
    Object.assign(axis, { type: "log", range: logRange(block), tickvals: logTicks(logRange(block), width) });
    if (block.x.kind !== "share") axis.tickformat = ",";
  } else if (allPoints(block).every(({ x }) => Number.isInteger(x) && x < 10)) {
    axis.dtick = 1;
  }
  return axis;
}

function plotFigure(block, theme, width) {
  const height = heightOf(block, width);
  const labels = block.style === "points" ? labelPlaces(block, width, height) : new Map();
  const isSideways = block.style === "bars";
  const places = placeAxis(block, theme, width);
  const values = { ...plotAxis(block.y, theme, isSideways ? 0.6 * width : height), rangemode: "tozero" };
  const layout = {
    width,
    height,
    font: { family: "system-ui, Helvetica, Arial, sans-serif", size: 12, color: theme.ink },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    margin: { l: 10, r: 20, t: 16 + legendHeight(block, width), b: 10 },
    xaxis: isSideways ? values : places,
    yaxis: isSideways ? places : values,
    showlegend: block.series.length > 1 || block.levels.length > 0,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    barcornerradius: 3,
    bargap: 0.3,
    hovermode: "closest",
    shapes: levelShapes(block, width),
  };
  const data = block.series.flatMap((_, index) => seriesTraces(block, index, { theme, width, labels }));
  return { data, layout };
}

// A saved picture is for paper, and stands alone: it is light, and has its title.
async function savePicture(block, format) {
  const { data, layout } = plotFigure(block, LIGHT, SAVED_WIDTH);
  const title = linesOf(block.title, 80);
  const room = 24 + 20 * title.length;
  layout.title = { text: title.map(plain).join("<br>"), x: 0.01, yref: "container", y: 1, yanchor: "top", pad: { t: 24 } };
  layout.margin.t += room;
  layout.paper_bgcolor = "#fff";
  const size = { width: SAVED_WIDTH, height: layout.height + room, scale: format === "png" ? 3 : 1 };
  download(`${block.table.file}.${format}`, await Plotly.toImage({ data, layout }, { format, ...size }));
}

function isDark() {
  const chosen = document.documentElement.style.colorScheme;
  if (chosen) return chosen === "dark";
  return matchMedia("(prefers-color-scheme: dark)").matches;
}

const chartBlocks = new Map(); // by the element that each is drawn in
const drawnWidths = new Map();

function draw(plot) {
  drawnWidths.set(plot, plot.clientWidth);
  const figure = plotFigure(chartBlocks.get(plot), isDark() ? DARK : LIGHT, plot.clientWidth);
  plot.style.height = `${figure.layout.height}px`;
  return Plotly.react(plot, { ...figure, config: { displayModeBar: false } });
}

function redrawCharts() {
  for (const plot of drawnWidths.keys()) draw(plot);
}

// Every chart has its height from the start, so that a link to a later view lands on that view.
function fitCharts() {
  for (const [plot, block] of chartBlocks) {
    if (!drawnWidths.has(plot)) {
      plot.style.height = `${heightOf(block, plot.clientWidth)}px`;
    } else if (drawnWidths.get(plot) !== plot.clientWidth) {
      draw(plot);
    }
  }
}

async function drawFirst(plot) {
  await draw(plot);
  plot.on("plotly_click", ({ points: [{ customdata }] }) => {
    const block = chartBlocks.get(plot);
    const [series, number] = customdata;
    const point = block.series[series].points[number];
    if (point.set !== null) read(point.set, `${block.y.title} ${point.text}`);
  });
}

// A chart is drawn when it comes near the screen, so that a long page opens at once.
const approaching = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      approaching.unobserve(target);
      drawFirst(target);
    }
  },
  { rootMargin: "400px" },
);

function chartBlock(block) {
  const plot = make("div", { class: "plot", role: "img", "aria-label": `${block.title}. Its values are under Data.` });
  chartBlocks.set(plot, block);
  approaching.observe(plot);

  const values = make("div", { class: "values" });
  const toggleValues = ({ target }) => {
    const shows = !values.hasChildNodes();
    values.replaceChildren(shows ? grid(block.table) : new DocumentFragment());
    target.setAttribute("aria-expanded", shows);
  };
  const tools = make(
    "span",
    { class: "tools" },
    button("Data", toggleValues),
    csvButton(block.table),
    button("SVG", () => savePicture(block, "svg")),
    button("PNG", () => savePicture(block, "png")),
  );
  return make("figure", { class: block.half && "half" }, bar(make("h3", {}, block.title), tools), plot, note(block.note), values);
}
