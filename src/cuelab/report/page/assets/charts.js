// Charts, in Okabe and Ito's colours. Shapes differ too, so that colour is never the only sign.

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
const SHAPES = ["circle", "diamond", "square", "triangle-up", "x", "star"];
const LABELLED = 7; // points of a series that are named on the chart
const drawn = new Map();

// Plotly reads some tags in its labels.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shown = (axis, value) =>
  typeof value !== "number" ? value : axis.kind.endsWith("share") ? percent(value) : String(+value.toPrecision(3));
const within = (axis, interval) => (interval ? `[${interval.map((end) => shown(axis, end)).join(", ")}]` : "");

function wrapped(name) {
  const lines = name.length > 16 ? name.match(/.{1,16}(?: |$)|.{1,16}/gs) : [name];
  return lines.map(plain).join("<br>");
}

// Each series' rightmost points, less those whose label would cover another.
function labelled(block) {
  const all = block.series.flatMap((s) => s.points);
  const across = (p) => (block.x.kind.startsWith("log") ? Math.log(p.x) : p.x);
  const span = (values) => Math.max(...values) - Math.min(...values);
  const [wide, high] = [span(all.map(across)) / 8, span(all.map((p) => p.y)) / 20];
  const near = (a, b) => Math.abs(across(a) - across(b)) < wide && Math.abs(a.y - b.y) < high;
  const named = [];
  for (const { points } of block.series.toReversed())
    for (const p of points.toSorted((a, b) => b.x - a.x).slice(0, LABELLED))
      if (!named.some((other) => near(p, other))) named.push(p);
  return new Set(named);
}

function traces(block, ink) {
  const named = block.mode === "points" && labelled(block);
  return block.series.flatMap(({ name, points }, index) => {
    if (!points.length) return []; // it keeps its colour from chart to chart
    const spare = index >= COLOURS.length;
    const colour = spare ? "#8b909866" : COLOURS[index];
    const x = points.map((p) => (typeof p.x === "string" ? wrapped(p.x) : p.x));
    const reach = (side) => points.map((p) => (p.interval ? Math.abs(p.interval[side] - p.y) : 0));
    const banded = block.mode === "lines" && points.length > 12;
    const main = {
      name: plain(name),
      type: block.mode === "bars" ? "bar" : "scatter",
      mode: block.mode === "points" ? "markers+text" : banded ? "lines" : "lines+markers",
      x,
      y: points.map((p) => p.y),
      customdata: points.map((_, n) => [index, n]),
      text: block.mode === "points" ? points.map((p) => (named.has(p) ? ` ${plain(p.label)}` : "")) : [],
      textposition: block.mode === "points" ? "top right" : "none",
      cliponaxis: false,
      hovertext: points.map((p) =>
        plain(`${p.label || name}, ${shown(block.x, p.x)}: ${shown(block.y, p.y)} ${within(block.y, p.interval)}`),
      ),
      hoverinfo: "text",
      showlegend: block.series.length > 1 && !spare,
      marker: { color: colour, size: block.mode === "points" ? 10 : 7, symbol: SHAPES[index % SHAPES.length] },
      line: { color: colour, width: spare ? 1 : 2 },
      error_y: {
        visible: !banded && points.some((p) => p.interval),
        array: reach(1),
        arrayminus: reach(0),
        color: block.mode === "bars" ? ink : `${colour.slice(0, 7)}88`,
        thickness: 1.2,
        width: block.mode === "points" ? 0 : 3,
      },
    };
    if (!banded || !points.some((p) => p.interval)) return [main];
    const edge = (side) => points.map((p) => p.interval?.[side] ?? p.y);
    const band = { x: [...x, ...x.toReversed()], y: [...edge(0), ...edge(1).toReversed()], fill: "toself" };
    return [{ ...band, mode: "none", fillcolor: `${colour}33`, hoverinfo: "skip", showlegend: false }, main];
  });
}

function figure(block, dark) {
  const [ink, rule] = dark ? ["#c9cdd2", "#343a42"] : ["#3c4046", "#e6e3dc"];
  const axis = ({ title, kind }) => ({
    title: { text: plain(title), standoff: 8 },
    type: { names: "category", log: "log", "log share": "log" }[kind] ?? "linear",
    tickformat: kind.endsWith("share") ? "~%" : "",
    minorloglabels: "complete",
    dtick: kind.startsWith("log") ? "D2" : undefined,
    gridcolor: rule,
    zerolinecolor: rule,
    automargin: true,
    fixedrange: true,
  });
  const across = { xref: "paper", x0: 0, x1: 1, layer: "below" };
  const tint = (n) => (n ? COLOURS[2] : "#8b9098");
  const whole = block.series.every((s) => s.points.every((p) => Number.isInteger(p.x) && p.x < 10));
  const layout = {
    font: { family: "system-ui, Helvetica, Arial, sans-serif", size: 12, color: ink },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    margin: { l: 10, r: block.levels.length ? 84 : 24, t: 16, b: 10 },
    xaxis: { ...axis(block.x), showgrid: false, ...(whole && block.x.kind === "number" && { dtick: 1 }) },
    yaxis: { ...axis(block.y), rangemode: "tozero" },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    barcornerradius: 3,
    bargap: block.series.every((s) => s.points.length < 4) ? 0.55 : 0.3,
    hovermode: "closest",
    shapes: block.levels.flatMap(({ y, interval }, n) => [
      ...(interval
        ? [{ ...across, type: "rect", y0: interval[0], y1: interval[1], fillcolor: `${tint(n)}1f`, line: { width: 0 } }]
        : []),
      { ...across, type: "line", y0: y, y1: y, line: { color: tint(n), width: 1.5, dash: n ? "dash" : "dot" } },
    ]),
    annotations: block.levels.map(({ name, y }) => ({
      ...{ text: plain(name), xref: "paper", x: 1, y },
      ...{ xanchor: "left", yanchor: "middle", showarrow: false },
    })),
  };
  return { data: traces(block, ink), layout };
}

function isDark() {
  const chosen = document.documentElement.style.colorScheme;
  return chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function draw(plot, block) {
  const config = { displayModeBar: false, responsive: true };
  return Plotly.react(plot, { ...figure(block, isDark()), config });
}

// A chart is drawn when it comes near the screen, so that a long page opens at once.
const approaching = new IntersectionObserver(
  async (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      approaching.unobserve(target);
      drawn.set(target, target.block);
      await draw(target, target.block);
      target.on("plotly_click", ({ points: [{ customdata: [series, n] }] }) => {
        const { link } = target.block.series[series].points[n];
        if (leads(link)) read(link);
      });
    }
  },
  { rootMargin: "400px" },
);

function chart(block) {
  if (!block.series.some(({ points }) => points.length)) return null;
  const plot = make("div", { class: "plot", role: "img", "aria-label": `${block.title}. Its values are under Data.` });
  plot.block = block;
  approaching.observe(plot);
  const points = block.series.flatMap(({ name, points }) => points.map((point) => ({ ...point, name })));
  const header = ["series", block.x.title, block.y.title || block.title];
  const save = async (format) => {
    const size = { width: 800, height: 480, scale: format === "png" ? 3 : 1 };
    const { data, layout } = figure(block, false); // for paper
    download(`${block.title}.${format}`, await Plotly.toImage({ data, layout: { ...layout, paper_bgcolor: "#fff" } }, { format, ...size }));
  };
  const values = make("div");
  const toggle = ({ target }) => {
    const rows = points.map((p) => [p.label || p.name, shown(block.x, p.x), shown(block.y, p.y), within(block.y, p.interval)]);
    values.replaceChildren(...(values.firstChild ? [] : [table([...header, "95%"], rows, 1, points.map((p) => p.link))]));
    target.setAttribute("aria-expanded", Boolean(values.firstChild));
  };
  const exact = () => points.map((p) => [p.label || p.name, p.x, p.y, ...(p.interval ?? ["", ""])]);
  const tools = [
    button("Data", toggle),
    button("CSV", () => saveTable(block.title, [...header, "low", "high"], exact())),
    ...["svg", "png"].map((format) => button(format.toUpperCase(), () => save(format))),
  ];
  const hint = block.mode === "points" && points.some((p) => leads(p.link));
  return make(
    "figure",
    { class: block.wide ? "" : "half" },
    bar(make("h3", {}, block.title), tools),
    plot,
    hint && make("p", { class: "note" }, "Choose a point to read its responses beside uncued ones."),
    values,
  );
}
