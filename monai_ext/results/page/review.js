"use strict";
// Names and reasons come from users' files, so they only ever become text, never markup.

const { organs, cases, notes } = JSON.parse(document.getElementById("data").textContent);
const PAGE_SIZE = 25;
const CHART = { width: 330, height: 62, margin: 14, dotsHeight: 36 };
const COLORS = { outlier: "#c0162c", doubtful: "#a35d00", normal: "#2f6fb0", muted: "#7c8690", text: "#1c2126" };
const getElement = (id) => document.getElementById(id);
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
let page = 0;
let clickedCase = null; // the case whose dot was clicked

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatVolume(volume) {
  return volume.toFixed(volume < 10 ? 1 : 0);
}

// A truncated organ is expected to be small, so it is an outlier only if it is large.
function isOutlier([volume, status], { inlierRange }) {
  if (volume === null || inlierRange === null) return false;
  return volume > inlierRange[1] || (volume < inlierRange[0] && status !== "cut off");
}

function isFlagged(entry, index) {
  return entry.outliers[index] || !["ok", "not trained", ""].includes(entry.organs[index][1]);
}

function getComparator() {
  const [kind, index] = getElement("sort").value.split(" ");
  if (kind === "name") return () => 0; // The cases are stored by name, and sorting is stable.
  if (kind === "worst") return (a, b) => b.priority - a.priority || b.outlierCount - a.outlierCount;
  const sign = kind === "smallest" ? 1 : -1;
  const key = (entry) => (entry.organs[index][0] === null ? Number.MAX_VALUE : sign * entry.organs[index][0]);
  return (a, b) => key(a) - key(b);
}

function filterCases() {
  if (clickedCase) return [clickedCase];
  const [text, status, organ] = ["find", "status", "organ"].map((id) => getElement(id).value);
  const matchesFilters = (entry) =>
    entry.text.includes(text.trim().toLowerCase()) &&
    (!status || (status === "outlier" ? entry.outlierCount > 0 : entry.status === status)) &&
    (!organ || isFlagged(entry, Number(organ)));
  return cases.filter(matchesFilters).sort(getComparator());
}

function renderOrgan(entry, index) {
  const [volume, status] = entry.organs[index];
  const outlier = entry.outliers[index];
  const details = [volume !== null && `${formatVolume(volume)} mL`, status !== "ok" && status, outlier && "outlier"];
  const className = outlier ? "outlier" : ["doubtful", "rejected"].includes(status) ? status : "";
  return createElement("li", { className }, `${organs[index].name}: ${details.filter(Boolean).join(", ")}`);
}

function renderCase(entry) {
  const badge = createElement("span", { className: `badge ${entry.status}` }, entry.status);
  const details = createElement(
    "div",
    {},
    createElement("h2", {}, badge, createElement("span", { className: "name" }, entry.case)),
    createElement("p", { className: "source" }, entry.source + (entry.series ? `, series ${entry.series}` : "")),
    createElement("p", { className: "reason" }, entry.reason),
    createElement("p", { className: "decision" }, entry.decision && `Decision: ${entry.decision}. ${entry.comment}`),
    createElement("ul", {}, ...organs.flatMap((_, index) => (entry.organs[index][1] ? [renderOrgan(entry, index)] : []))),
  );
  if (!entry.preview) return createElement("article", { className: "no-preview" }, details);
  const preview = createElement("img", { loading: "lazy", alt: `The mask of ${entry.case}`, src: entry.preview });
  return createElement("article", {}, details, createElement("a", { href: entry.preview, target: "_blank" }, preview));
}

// Only one page of cases is in the DOM, so large cohorts stay responsive.
function showCases() {
  const selected = filterCases();
  const first = page * PAGE_SIZE;
  const shown = selected.slice(first, first + PAGE_SIZE);
  getElement("cases").replaceChildren(...shown.map(renderCase));
  getElement("shown").textContent = shown.length ? `${first + 1} to ${first + shown.length} of ${selected.length}` : "none";
  getElement("previous").disabled = page === 0;
  getElement("next").disabled = first + PAGE_SIZE >= selected.length;
}

function goToPage(newPage) {
  page = newPage;
  showCases();
  window.scrollTo(0, getElement("cases").offsetTop - getElement("controls").offsetHeight);
}

function drawDot(context, { x, y, entry }, index, radius) {
  const status = entry.organs[index][1];
  context.beginPath();
  if (entry.outliers[index]) {
    [[0, -5], [5, 0], [0, 5], [-5, 0]].forEach(([right, down]) => context.lineTo(x + right, y + down));
    context.fillStyle = COLORS.outlier;
  } else if (status === "doubtful") {
    [[0, -1.4], [1.3, 1], [-1.3, 1]].forEach(([right, down]) => context.lineTo(x + right * radius, y + down * radius));
    context.fillStyle = COLORS.doubtful;
  } else {
    context.arc(x, y, radius, 0, 2 * Math.PI);
    context.fillStyle = COLORS.normal;
    if (status === "cut off") return context.stroke();
  }
  context.fill();
}

// Volumes on a log axis. The vertical position is jitter.
function renderChart(organ, index) {
  const measured = cases.filter((entry) => entry.organs[index][0]);
  const volumes = measured.map((entry) => entry.organs[index][0]);
  const low = volumes.reduce((a, b) => Math.min(a, b), Infinity) / 1.05;
  const high = volumes.reduce((a, b) => Math.max(a, b), 0) * 1.05;
  const toX = (volume) => CHART.margin + ((CHART.width - 2 * CHART.margin) * Math.log(volume / low)) / Math.log(high / low);
  const dots = measured.map((entry, n) => ({ entry, x: toX(volumes[n]), y: 6 + CHART.dotsHeight * ((0.5 + n * 0.618034) % 1) }));

  const scale = window.devicePixelRatio;
  const canvas = createElement("canvas", { width: CHART.width * scale, height: CHART.height * scale });
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  Object.assign(context, { fillStyle: "#f3f5f7", strokeStyle: COLORS.muted, font: "11px sans-serif", textAlign: "center" });
  context.fillRect(0, 0, CHART.width, CHART.dotsHeight + 12);
  const getDrawOrder = ({ entry }) => 2 * entry.outliers[index] + (entry.organs[index][1] === "doubtful");
  for (const dot of dots.sort((a, b) => getDrawOrder(a) - getDrawOrder(b))) drawDot(context, dot, index, dots.length > 200 ? 1.6 : 3);
  context.fillStyle = COLORS.text;
  if (organ.median) context.fillRect(toX(organ.median), 0, 1, CHART.dotsHeight + 12);
  for (const fraction of dots.length ? [0.04, 0.27, 0.5, 0.73, 0.96] : []) {
    const volume = Number((low * (high / low) ** fraction).toPrecision(2));
    context.fillText(volume, toX(volume), CHART.height - 2);
  }

  const findNearestCase = (event) => {
    const distance = (dot) => Math.hypot(dot.x - event.offsetX, dot.y - event.offsetY);
    return dots.reduce((a, b) => (distance(b) < distance(a) ? b : a)).entry;
  };
  if (dots.length) {
    canvas.onmousemove = (event) => (canvas.title = findNearestCase(event).case);
    canvas.onclick = (event) => {
      clickedCase = findNearestCase(event);
      getElement("find").value = clickedCase.case;
      goToPage(0);
    };
  }
  const outliers = measured.filter((entry) => entry.outliers[index]).length;
  const caption = createElement("figcaption", {}, createElement("b", {}, organ.name));
  if (organ.median) caption.append(` ${formatVolume(organ.median)} mL`);
  if (outliers) caption.append(createElement("span", { className: "key outlier" }, `◆ ${outliers}`));
  return createElement("figure", {}, caption, canvas);
}

cases.sort((a, b) => compareNames(a.case, b.case));
for (const entry of cases) {
  entry.text = `${entry.case} ${entry.source} ${entry.reason}`.toLowerCase();
  entry.outliers = organs.map((organ, index) => isOutlier(entry.organs[index], organ));
  entry.outlierCount = entry.outliers.filter(Boolean).length;
}
const formatCount = (status) => `${cases.filter((entry) => entry.status === status).length} ${status}`;
const rejections = ["partly rejected", "rejected"].filter((status) => cases.some((entry) => entry.status === status));
const counts = ["failed", "review", "ok", ...rejections].map(formatCount);
getElement("counts").textContent = `Cases: ${cases.length}. ${counts.join(", ")}.`;
getElement("notes").append(...notes.map((note) => createElement("li", {}, note)));
getElement("charts").append(...organs.map(renderChart));
organs.forEach(({ name }, index) => {
  getElement("organ").append(new Option(name, index));
  getElement("sort").append(...["smallest", "largest"].map((end) => new Option(`${name}, ${end} first`, `${end} ${index}`)));
});
getElement("controls").onsubmit = (event) => event.preventDefault();
getElement("controls").oninput = () => {
  [page, clickedCase] = [0, null];
  showCases();
};
getElement("previous").onclick = () => goToPage(page - 1);
getElement("next").onclick = () => goToPage(page + 1);
showCases();
