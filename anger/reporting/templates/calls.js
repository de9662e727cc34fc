// The two views, the selection and the keyboard. Text from the data is only ever set as text.

const PAGE_SIZE = 50;
const TURN_MARGIN_SECONDS = 0.1;
const CONTEXT_BEFORE_SECONDS = 5;
const CONTEXT_AFTER_SECONDS = 3;

const findElement = (selector) => document.querySelector(selector);
const page = JSON.parse(findElement("#data").textContent);
page.calls.forEach((call, rank) => {
  call.rank = rank;
  call.turns = call.turns.map(([channel, start, end, score, angry, speaker, label]) => {
    return { call, channel, start, end, score, angry, speaker, label };
  });
  call.flaggedCount = call.turns.filter((turn) => turn.angry).length;
});
page.suggestions = page.suggestions.map(([callIndex, turnIndex, size, cutoff]) => {
  return { turn: page.calls[callIndex].turns[turnIndex], size, cutoff };
});

const showError = (message) => (findElement("#error").textContent = message);
const store = new MarkStore(page, showError);
const player = new Player(page, findElement("audio"), updatePlayhead, showError);
const playhead = createElement("div", "playhead");
const turnElements = new Map();
const state = { showsSuggestions: false, rows: [], renderedCount: 0, selected: undefined };

const MARK_NAMES = { positive: page.target, negative: `not ${page.target}`, unsure: "unsure" };
const FILTERS = {
  all: () => true,
  flagged: (call) => call.angry,
  unflagged: (call) => call.status === "ok" && !call.angry,
  marked: (call) => call.turns.some((turn) => store.findMark(turn)),
  unmarked: (call) => call.turns.length && !FILTERS.marked(call),
  unscored: (call) => call.status !== "ok",
};
const ORDERS = {
  highest: (a, b) => a.rank - b.rank,
  lowest: (a, b) => (a.score === null) - (b.score === null) || b.rank - a.rank,
  turns: (a, b) => b.flaggedCount - a.flaggedCount,
  longest: (a, b) => (b.seconds ?? 0) - (a.seconds ?? 0),
  name: (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }),
};
const ACTIONS = {
  playTurn: () => (player.isPlaying ? player.stopPlayback() : playSelection(false)),
  playContext: () => playSelection(true),
  markPositive: () => markSelection("positive"),
  markNegative: () => markSelection("negative"),
  markUnsure: () => markSelection("unsure"),
  clearMark: () => markSelection(undefined),
};
const KEYS = {
  " ": ACTIONS.playTurn,
  c: ACTIONS.playContext,
  a: ACTIONS.markPositive,
  n: ACTIONS.markNegative,
  u: ACTIONS.markUnsure,
  x: ACTIONS.clearMark,
  arrowleft: () => moveByTurn(-1),
  arrowright: () => moveByTurn(1),
  arrowup: () => moveByRow(-1),
  arrowdown: () => moveByRow(1),
};

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function formatTime(seconds) {
  return new Date(1000 * seconds).toISOString().slice(11, 19).replace(/^00:0?|^0/, "");
}

function formatPercent(fraction) {
  return `${100 * fraction}%`;
}

function formatParty({ channel, speaker }) {
  return speaker ? `speaker ${speaker}` : `channel ${channel}`;
}

function formatPosition(turn) {
  return `${formatParty(turn)}, ${formatTime(turn.start)} to ${formatTime(turn.end)}`;
}

function formatVerdict({ score, angry, label }) {
  if (score === null) return "no speech";
  const name = label ?? MARK_NAMES[angry ? "positive" : "negative"];
  return `${name} ${score < 0 ? "" : "+"}${score.toFixed(1)}`;
}

function renderVerdict(result) {
  const text = result.status === "error" ? "error" : formatVerdict(result);
  return createElement("span", `verdict ${result.angry ? "flagged" : ""}`, text);
}

function renderWaveform(call, channel) {
  const peaks = decodeBase64(call.waveforms[channel - 1]);
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", `0 -255 ${peaks.length} 510`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", Array.from(peaks, (peak, x) => `M${x}.5 ${-peak}V${peak}`).join(""));
  svg.append(path);
  svg.onclick = (event) => {
    const { left, width } = svg.getBoundingClientRect();
    svg.after(playhead);
    player.playRange(call, (call.seconds * (event.clientX - left)) / width, Infinity);
  };
  return svg;
}

function renderTurnButton(turn, className, ...children) {
  const button = createElement("button", className, ...children);
  button.tabIndex = -1; // the arrow keys move between turns
  button.disabled = !turn.call.path;
  button.onclick = () => selectTurn(turn);
  turnElements.set(turn, button);
  updateTurn(turn);
  return button;
}

function renderTurnBar(turn) {
  const { seconds = turn.call.turns.at(-1).end, threshold } = turn.call;
  const bar = renderTurnButton(turn, `turn ${turn.angry ? "flagged" : ""}`);
  bar.title = bar.ariaLabel = `${formatPosition(turn)}: ${formatVerdict(turn)}`;
  bar.style.left = formatPercent(turn.start / seconds);
  bar.style.width = formatPercent((turn.end - turn.start) / seconds);
  bar.style.setProperty("--height", `${Math.min(2 + 2.5 * Math.abs(turn.score - threshold), 22)}px`);
  return bar;
}

function renderParty(call, party) {
  const turns = call.turns.filter((turn) => formatParty(turn) === formatParty(party));
  const waveform = call.waveforms && renderWaveform(call, turns[0]?.channel ?? party.channel ?? 1);
  const bars = createElement("div", "turns", ...turns.map(renderTurnBar));
  const name = createElement("div", "secondary", formatParty(party));
  const timeline = turns.length && createElement("div", "timeline", waveform, bars);
  return createElement("section", "", createElement("div", "", name, renderVerdict(party)), timeline);
}

function renderCall(call) {
  const duration = call.seconds && createElement("span", "secondary", `${formatTime(call.seconds)} long`);
  return createElement(
    "article",
    "",
    createElement("header", "", createElement("h2", "", call.name), duration, renderVerdict(call)),
    call.message && createElement("div", "secondary", call.message),
    ...(call.turns.length ? call.parties.map((party) => renderParty(call, party)) : []),
  );
}

function renderSuggestion(turn, index) {
  return renderTurnButton(
    turn,
    "suggestion",
    createElement("span", "secondary", `${index + 1}`),
    createElement("span", "", turn.call.name),
    createElement("span", "secondary", formatPosition(turn)),
    createElement("span", ""),
  );
}

// A row is a call or a suggestion: the turns that can be selected in it, and its renderer.
function listRows() {
  if (state.showsSuggestions) {
    return page.suggestions.map(({ turn }, index) => {
      return { turns: [turn], render: () => renderSuggestion(turn, index) };
    });
  }
  const query = findElement("#search").value.trim().normalize().toLowerCase();
  return page.calls
    .filter((call) => call.name.normalize().toLowerCase().includes(query))
    .filter(FILTERS[findElement("#filter").value])
    .sort(ORDERS[findElement("#order").value])
    .map((call) => ({ turns: call.path ? call.turns : [], render: () => renderCall(call) }));
}

function renderView(showsSuggestions) {
  player.stopPlayback();
  Object.assign(state, { showsSuggestions, renderedCount: 0, selected: undefined });
  state.rows = listRows();
  turnElements.clear();
  findElement("main").replaceChildren();
  findElement("#show-calls").ariaPressed = !showsSuggestions;
  findElement("#show-suggestions").ariaPressed = showsSuggestions;
  findElement("#filters").hidden = showsSuggestions;
  findElement("#hint").textContent = showsSuggestions
    ? "A random sample that favours high scores. Label it in order, and stop at any point; 100 " +
      "turns are a good start. Scores are hidden so that they do not influence you."
    : `${state.rows.length.toLocaleString("en")} listed. Each bar is a turn, and rises above the ` +
      "line if its score is over the threshold. Click a bar or the waveform to play it.";
  renderRows(PAGE_SIZE);
  updateStatus();
  const next = showsSuggestions && page.suggestions.find(({ turn }) => !store.findMark(turn));
  if (next) selectTurn(next.turn);
}

function renderRows(count) {
  const rows = state.rows.slice(state.renderedCount, count);
  findElement("main").append(...rows.map((row) => row.render()));
  state.renderedCount += rows.length;
  findElement("#show-more").hidden = state.renderedCount === state.rows.length;
}

function updateTurn(turn) {
  const [element, value] = [turnElements.get(turn), store.findMark(turn)?.value ?? ""];
  element.dataset.mark = value;
  element.ariaCurrent = turn === state.selected;
  if (!state.showsSuggestions) return;
  element.lastChild.className = value && `verdict ${value}`;
  element.lastChild.textContent = MARK_NAMES[value] ?? "";
}

function updateStatus() {
  const labelled = store.listLabelledTurns();
  const positiveCount = labelled.filter(({ mark }) => mark.value === "positive").length;
  findElement("#mark-count").textContent = `${labelled.length} marked, ${positiveCount} ${page.target}`;
  findElement("#export").disabled = !labelled.length;
  for (const turn of turnElements.keys()) updateTurn(turn);
  const turn = state.selected;
  const value = turn && store.findMark(turn)?.value;
  const description = turn && [
    `${turn.call.name}, ${formatPosition(turn)}`,
    !state.showsSuggestions && `: ${formatVerdict(turn)}`,
    value && `, marked ${MARK_NAMES[value]}`,
  ];
  findElement("#selection").textContent =
    description?.filter(Boolean).join("") ?? "Click a turn, or press →, to play and mark it.";
  for (const button of document.querySelectorAll("[data-action]")) button.disabled = !turn;
}

function updatePlayhead() {
  const { call, start, end, audio } = player;
  if (!call) return;
  const getFraction = (time) => Math.min(Math.max((time - start) / (end - start), 0), 1);
  playhead.style.left = formatPercent(audio.currentTime / call.seconds);
  findElement("#progress-head").style.left = formatPercent(getFraction(audio.currentTime));
  const turn = state.selected?.call === call ? state.selected : { start, end: start };
  Object.assign(findElement("#progress-turn").style, {
    left: formatPercent(getFraction(turn.start)),
    width: formatPercent(getFraction(turn.end) - getFraction(turn.start)),
  });
}

function findSelectedRow() {
  return state.rows.findIndex((row) => row.turns.includes(state.selected));
}

function selectTurn(turn) {
  state.selected = turn;
  renderRows(PAGE_SIZE * Math.ceil((findSelectedRow() + 1) / PAGE_SIZE));
  showError("");
  updateStatus();
  turnElements.get(turn).scrollIntoView({ block: "nearest" });
  playSelection(false);
}

function playSelection(hasContext) {
  const turn = state.selected;
  if (!turn) return;
  turnElements.get(turn).closest(".timeline")?.append(playhead);
  const before = hasContext ? CONTEXT_BEFORE_SECONDS : TURN_MARGIN_SECONDS;
  const after = hasContext ? CONTEXT_AFTER_SECONDS : TURN_MARGIN_SECONDS;
  player.playRange(turn.call, turn.start - before, turn.end + after);
}

function moveByTurn(step) {
  const turns = state.rows.flatMap((row) => row.turns);
  const turn = turns[turns.indexOf(state.selected) + step];
  if (turn) selectTurn(turn);
}

// Selects the highest-scoring turn of the next or previous row that has any.
function moveByRow(step) {
  let index = findSelectedRow() + step;
  while (state.rows[index]?.turns.length === 0) index += step;
  const turn = state.rows[index]?.turns.reduce((a, b) => (b.score > a.score ? b : a));
  if (turn) selectTurn(turn);
}

function markSelection(value) {
  const turn = state.selected;
  if (!turn) return;
  store.setMark(turn, value);
  updateStatus();
  if (!value) return;
  if (!state.showsSuggestions) return moveByTurn(1);
  const following = page.suggestions.slice(findSelectedRow() + 1);
  const next = following.find((suggestion) => !store.findMark(suggestion.turn));
  if (next) selectTurn(next.turn);
}

function exportMarks() {
  const link = createElement("a");
  link.href = URL.createObjectURL(new Blob([store.formatManifest()], { type: "text/csv" }));
  link.download = "labelled.csv";
  link.click();
}

findElement("#show-calls").onclick = () => renderView(false);
findElement("#show-suggestions").onclick = () => renderView(true);
findElement("#search").oninput = () => renderView(false);
findElement("#filter").onchange = findElement("#order").onchange = () => renderView(false);
findElement("#show-more").onclick = () => renderRows(state.renderedCount + PAGE_SIZE);
findElement("#export").onclick = exportMarks;
for (const button of document.querySelectorAll("[data-action]")) {
  button.onclick = ACTIONS[button.dataset.action];
}
addEventListener("keydown", (event) => {
  const action = KEYS[event.key?.toLowerCase()];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (!action || hasModifier || event.target.matches("input, select")) return;
  event.preventDefault();
  // A key that is held down must not mark turns that nobody has heard.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
// Firefox would also click the focused button when Space is released.
addEventListener("keyup", (event) => {
  if (event.key === " " && event.target.matches("button")) event.preventDefault();
});
// Another tab has changed the marks.
addEventListener("storage", () => {
  store.cache.clear();
  updateStatus();
});
renderView(false);
