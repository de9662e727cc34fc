// The marks of turns: their storage in the browser, their inclusion probabilities, and the export.

// Turns that were skipped without a mark count as missing at random, up to this fraction.
const MAX_SKIPPED_FRACTION = 0.1;

class MarkStore {
  // `page` is the page's data, with a `turns` array of objects in each call.
  constructor(page, onError) {
    this.page = page;
    this.onError = onError;
    this.cache = new Map();
  }

  // Marks belong to a recording's content, so they survive renaming and a rebuilt page.
  getStorageKey(call) {
    return `anger-marks:${this.page.target}:${call.key}`;
  }

  readMarks(call) {
    if (!this.cache.has(call.key)) {
      this.cache.set(call.key, []);
      this.accessStorage(() => {
        this.cache.set(call.key, JSON.parse(localStorage.getItem(this.getStorageKey(call))) ?? []);
      });
    }
    return this.cache.get(call.key);
  }

  writeMarks(call, marks) {
    this.cache.set(call.key, marks);
    this.accessStorage(() => {
      if (marks.length) localStorage.setItem(this.getStorageKey(call), JSON.stringify(marks));
      else localStorage.removeItem(this.getStorageKey(call));
    });
  }

  accessStorage(operation) {
    try {
      operation();
    } catch (error) {
      this.onError(`The browser cannot store marks (${error.name}). Export them before you leave.`);
    }
  }

  // Another release or model can move a turn's boundaries, so a mark matches by overlap.
  findMark(turn) {
    return this.readMarks(turn.call).find((mark) => {
      const overlap = Math.min(mark.end, turn.end) - Math.max(mark.start, turn.start);
      const longest = Math.max(mark.end - mark.start, turn.end - turn.start);
      return mark.channel === turn.channel && overlap > longest / 2;
    });
  }

  // `value` is "positive", "negative", "unsure", or undefined to clear the mark.
  setMark(turn, value) {
    const previous = this.findMark(turn);
    const marks = this.readMarks(turn.call).filter((mark) => mark !== previous);
    const { channel, start, end } = turn;
    if (value) marks.push({ ...previous, channel, start, end, value });
    this.writeMarks(turn.call, marks);
    this.updateProbabilities();
  }

  // The random sample is the longest prefix of the suggestions that has been reviewed.
  getSample() {
    let [markedCount, length] = [0, 0];
    this.page.suggestions.forEach(({ turn }, index) => {
      if (!this.findMark(turn)) return;
      markedCount += 1;
      if (markedCount >= (1 - MAX_SKIPPED_FRACTION) * (index + 1)) length = index + 1;
    });
    return this.page.suggestions.slice(0, length);
  }

  // A turn has the same random number in every page. Its inclusion probability over all pages is
  // therefore the maximum of `probability`, in this page, and `earlierProbability`.
  updateProbabilities() {
    const sample = this.getSample();
    this.page.suggestions.forEach(({ turn, size }, index) => {
      const mark = this.findMark(turn);
      if (!mark) return;
      const probability = index < sample.length ? Math.min(1, size / sample.at(-1).cutoff) : 0;
      if (mark.pageId === this.page.id && mark.probability === probability) return;
      if (mark.pageId !== this.page.id) mark.earlierProbability = getInclusionProbability(mark);
      Object.assign(mark, { pageId: this.page.id, probability });
      this.writeMarks(turn.call, this.readMarks(turn.call));
    });
  }

  // Copies of a recording share their marks, and are listed once.
  listLabelledTurns() {
    const calls = new Map(this.page.calls.filter((call) => call.path).map((call) => [call.key, call]));
    return [...calls.values()]
      .filter((call) => this.readMarks(call).length)
      .flatMap((call) => call.turns.map((turn) => ({ turn, mark: this.findMark(turn) })))
      .filter(({ mark }) => mark && mark.value !== "unsure");
  }

  formatManifest() {
    this.updateProbabilities();
    const { target } = this.page;
    const labels = { positive: target, negative: target === "angry" ? "not angry" : "other" };
    const rows = this.listLabelledTurns().map(({ turn, mark }) => [
      turn.call.path,
      turn.channel,
      turn.start,
      turn.end,
      labels[mark.value],
      `call-${turn.call.key.slice(0, 12)}`,
      turn.score,
      Number(getInclusionProbability(mark).toPrecision(6)) || null,
    ]);
    const header = "path,channel,start,end,label,dialog,score,inclusion_probability";
    const lines = [header, ...rows.map((row) => row.map(formatCell).join(","))];
    return `\ufeff${lines.join("\r\n")}\r\n`; // Excel needs the byte order mark to read UTF-8
  }
}

function getInclusionProbability(mark) {
  return Math.max(mark.probability ?? 0, mark.earlierProbability ?? 0);
}

// A spreadsheet would evaluate text that starts with one of = + - @ as a formula.
function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}
