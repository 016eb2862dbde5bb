// The queue of cases and the decisions. Names and comments only ever become text, never markup.

import { Viewer } from "./planes.js";

const WHOLE_CASE = "";
const PREVIEW_DELAY_MS = 400;
const getElement = (id) => document.getElementById(id);
const viewer = new Viewer(sendRequest, reportError);
// This tab's decisions, for undo. The storage keeps them across a reload.
const undoStack = JSON.parse(sessionStorage.getItem("undo") ?? "[]");
let cases = [];
let caseIndex = 0;
let current = null; // The server's description of the displayed case, or null.
let selectedOrgan = WHOLE_CASE;

async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not respond. Run `review` again, and open the URL that it prints.");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

async function fetchJson(url, options) {
  return (await sendRequest(url, options)).json();
}

function reportError(error) {
  getElement("error").textContent = error.message;
  if (error.status === 409) runExclusively(() => openCase(caseIndex, selectedOrgan), error.message);
}

// Input is dropped while an action runs, so that a decision never applies to a case that is not yet drawn.
async function runExclusively(action, errorText = "") {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = true;
  getElement("error").textContent = errorText;
  try {
    await action().finally(() => (document.body.ariaBusy = false));
  } catch (error) {
    reportError(error);
  }
}

const isDecided = ({ decision }) => Boolean(decision) && decision !== "lapsed";
const isPending = (entry) => entry.status !== "failed" && !isDecided(entry);
const formatOrgan = (organ) => organ.replaceAll("_", " ") || "whole case";
const getItems = () => [{ ...current, id: null, organ: WHOLE_CASE }, ...current.organs];

function findPendingOrgan() {
  const needsDecision = (organ) => (organ.isFlagged || organ.decision === "lapsed") && !isDecided(organ);
  return current.organs.find(needsDecision)?.organ ?? WHOLE_CASE;
}

function findPendingCase(startIndex) {
  const index = cases.findIndex((entry, index) => index >= startIndex && isPending(entry));
  return index >= 0 ? index : cases.findIndex(isPending);
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function renderRow(name, { decision, status }, onclick, ...details) {
  const state = createElement("span", { className: `state ${decision || status}` }, decision || status);
  return createElement("li", { onclick, title: name }, createElement("span", { className: "name" }, name), ...details, state);
}

function renderCaseRow(entry, index) {
  return renderRow(entry.name, entry, () => runExclusively(() => openCase(index)));
}

function renderOrganRow(item) {
  const { organ, volume_ml: volume, predicted_dice: dice, color } = item;
  const details = [volume && `${volume.toFixed(volume < 10 ? 1 : 0)} mL`, typeof dice === "number" && `Dice ≈${dice.toFixed(2)}`];
  const text = createElement("span", { className: "details" }, details.filter(Boolean).join(", "));
  const row = renderRow(formatOrgan(organ), item, () => runExclusively(() => selectOrgan(organ)), text);
  row.prepend(createElement("span", { className: "swatch" }));
  if (color) row.firstChild.style.background = `rgb(${color})`;
  row.ariaCurrent = organ === selectedOrgan;
  return row;
}

function renderCaseList() {
  const list = getElement("cases"), row = renderCaseRow(cases[caseIndex], caseIndex);
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  list.children[caseIndex].replaceWith(Object.assign(row, { ariaCurrent: true }));
  row.scrollIntoView({ block: "nearest" });
  const pending = cases.filter(isPending), decidedCount = cases.filter(isDecided).length;
  const flaggedCount = pending.filter((entry) => entry.status === "review").length;
  getElement("progress").textContent = `${decidedCount} of ${decidedCount + pending.length} decided\n${flaggedCount} flagged left`;
}

function setCurrent(description) {
  current = description;
  Object.assign(cases[caseIndex], { status: current.status, decision: current.decision });
  getElement("notes").textContent = current.notes.join("\n");
  if (current.tableError) getElement("error").textContent = current.tableError;
  renderCaseList();
}

function selectOrgan(organ) {
  const items = getItems(), item = items.find((other) => other.organ === organ) ?? items[0];
  selectedOrgan = item.organ;
  getElement("organs").replaceChildren(...items.map(renderOrganRow));
  const lines = [item.organ && !item.center && "Not in the mask.", item.reason, item.comment && `Comment: ${item.comment}`];
  getElement("reason").textContent = lines.filter(Boolean).join("\n");
  return viewer.focusOrgan(item);
}

async function openCase(index, organ) {
  if (index !== caseIndex) getElement("comment").value = "";
  [caseIndex, current] = [index, null];
  const { id, name } = cases[index];
  history.replaceState(null, "", `#${id}`);
  viewer.setVolume(null);
  renderCaseList();
  getElement("name").textContent = name;
  for (const id of ["organs", "notes"]) getElement(id).replaceChildren();
  getElement("reason").textContent = "Loading…";
  // A long scan takes seconds to decompress. Its preview shows the flagged organ meanwhile.
  const timer = setTimeout(() => (getElement("preview").style.backgroundImage = `url(cases/${id}/preview)`), PREVIEW_DELAY_MS);
  try {
    setCurrent(await fetchJson(`cases/${id}`));
  } finally {
    clearTimeout(timer);
    getElement("reason").textContent = getElement("preview").style.backgroundImage = "";
  }
  viewer.setVolume(current);
  await selectOrgan(organ ?? findPendingOrgan());
  // The server loads the next case meanwhile. Its error is reported when it is opened.
  const next = cases[findPendingCase(index + 1)];
  if (next) fetch(`cases/${next.id}`).catch(() => {});
}

async function openPendingCase(startIndex) {
  for (let index; (index = findPendingCase(startIndex)) >= 0; ) {
    await openCase(index);
    if (isPending(current)) return; // Otherwise another tab has decided it.
  }
  getElement("message").textContent += " Every case is decided. cases.csv and volumes.csv have the result.";
  await (current ? selectOrgan(WHOLE_CASE) : openCase(caseIndex));
}

async function decide(decision, organ) {
  if (!current) return;
  const body = JSON.stringify({ organ, decision, comment: getElement("comment").value.trim() });
  const stored = await fetchJson(`cases/${current.id}/${current.version}/decisions`, { method: "POST", body });
  undoStack.push({ caseId: current.id, id: stored.id, organ });
  sessionStorage.setItem("undo", JSON.stringify(undoStack));
  getElement("comment").value = "";
  getElement("message").textContent = `Saved: ${current.name}, ${formatOrgan(organ)} ${decision || "undecided"}.`;
  setCurrent(stored.case);
  if (!decision) await selectOrgan(organ);
  else await (isPending(current) ? selectOrgan(findPendingOrgan()) : openPendingCase(caseIndex + 1));
}

async function undo() {
  if (!undoStack.length) throw new Error("This tab has no decision to undo. X withdraws the selected one.");
  const { caseId, id, organ } = undoStack.at(-1), index = cases.findIndex((entry) => entry.id === caseId);
  if (index >= 0) await sendRequest(`cases/${caseId}/decisions/${id}`, { method: "DELETE" });
  undoStack.pop();
  sessionStorage.setItem("undo", JSON.stringify(undoStack));
  if (index < 0) throw new Error("The case of that decision is no longer in the results directory.");
  getElement("message").textContent = `Undone: ${cases[index].name}, ${formatOrgan(organ)}.`;
  await openCase(index, organ);
}

async function stepOrgan(step) {
  if (!current) return;
  const organs = getItems().map((item) => item.organ);
  await selectOrgan(organs.at((organs.indexOf(selectedOrgan) + step) % organs.length));
}

const stepCase = (step) => openCase((caseIndex + step + cases.length) % cases.length);
const EXCLUSIVE_ACTIONS = {
  a: (shiftKey) => decide("accepted", shiftKey ? WHOLE_CASE : selectedOrgan),
  r: (shiftKey) => decide("rejected", shiftKey ? WHOLE_CASE : selectedOrgan),
  x: () => decide("", selectedOrgan),
  u: undo,
  n: () => stepCase(1),
  p: () => stepCase(-1),
  f: () => stepOrgan(0),
  arrowright: () => stepOrgan(1),
  arrowleft: () => stepOrgan(-1),
};
const VIEW_ACTIONS = {
  arrowup: (shiftKey) => viewer.scrollBy(shiftKey ? 10 : 1),
  arrowdown: (shiftKey) => viewer.scrollBy(shiftKey ? -10 : -1),
  "+": () => viewer.zoomBy(1.25),
  "=": () => viewer.zoomBy(1.25),
  "-": () => viewer.zoomBy(0.8),
  o: () => viewer.refresh({ showsOverlay: !viewer.showsOverlay }),
  w: () => viewer.selectNextWindow(),
  c: () => getElement("comment").focus(),
  ...Object.fromEntries(viewer.planes.map((activePlane, index) => [index + 1, () => viewer.refresh({ activePlane })])),
};

function handleKey(key, { shiftKey, repeat }) {
  if (key in VIEW_ACTIONS) VIEW_ACTIONS[key](shiftKey);
  // A held key must not decide one case after another.
  else if (!repeat) runExclusively(() => EXCLUSIVE_ACTIONS[key](shiftKey));
}

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.target === getElement("comment")) {
    if ((key === "enter" || key === "escape") && !event.isComposing) event.target.blur();
  } else if (!(event.ctrlKey || event.metaKey || event.altKey) && (key in VIEW_ACTIONS || key in EXCLUSIVE_ACTIONS)) {
    event.preventDefault();
    handleKey(key, event);
  }
};
for (const button of document.querySelectorAll("[data-key]")) button.onclick = (event) => handleKey(button.dataset.key, event);

document.body.ariaBusy = false;
runExclusively(async () => {
  cases = await fetchJson("cases");
  cases.forEach((entry, index) => getElement("cases").append(renderCaseRow(entry, index)));
  const index = cases.findIndex((entry) => `#${entry.id}` === location.hash);
  await (index >= 0 ? openCase(index) : openPendingCase(0));
});
