// The race: one worker against several, on the same product.
"use strict";

(() => {
  const LARGEST_SIDE = 6;
  const LARGEST_ENTRY = 1e6;
  const STEP_MS = 1100;
  const TONES = 8;

  const [play, step, reset, sizeChoice, workersChoice, status] = [
    "play", "step", "reset", "size", "workers", "status",
  ].map((name) => byId(`race-${name}`));
  const lanes = [
    { root: byId("sequential"), workers: () => 1 },
    { root: byId("parallel"), workers: () => Number(workersChoice.value) },
  ];
  const size = () => Number(sizeChoice.value);
  const upTo = (count) => [...Array(count).keys()];
  const stepsFor = (lane) => Math.ceil(size() ** 2 / lane.workers());

  // Entries are kept as typed, and outlive a change of size.
  const filled = (entry) => upTo(LARGEST_SIDE).map((i) => upTo(LARGEST_SIDE).map((j) => String(entry(i, j))));
  const typed = { a: filled((i, j) => ((3 * i + j) % 9) + 1), b: filled((i, j) => 9 - ((3 * i + j) % 9)) };
  let steps = 0;
  let timer = null;

  function entry(name, i, j) {
    const value = parseNumber(typed[name][i][j]);
    return value !== null && Math.abs(value) <= LARGEST_ENTRY ? value : NaN;
  }

  const terms = (i, j) => upTo(size()).map((k) => [entry("a", i, k), entry("b", k, j)]);
  const element = (i, j) => terms(i, j).reduce((sum, [left, right]) => sum + left * right, 0);
  const show = (value) => (Number.isNaN(value) ? "?" : String(Number(value.toPrecision(14))));
  const factor = (value) => (value < 0 ? `(${show(value)})` : show(value));
  const toneOf = (worker) => `tone-${(worker % TONES) + 1}`;

  function firstBadEntry() {
    for (const name of "ab") {
      for (const i of upTo(size())) {
        const j = upTo(size()).find((column) => Number.isNaN(entry(name, i, column)));
        if (j !== undefined) return `${name.toUpperCase()}, row ${i + 1}, column ${j + 1}`;
      }
    }
    return null;
  }

  function makeEntry(lane, name, i, j) {
    const input = make("input", "cell");
    input.autocomplete = "off";
    input.maxLength = 20;
    input.setAttribute("aria-label", `${name.toUpperCase()}, row ${i + 1}, column ${j + 1}`);
    // Both sides show the same entries, so the keyboard visits them once.
    if (lane !== lanes[0]) input.tabIndex = -1;
    input.addEventListener("focus", () => input.select());
    input.addEventListener("input", () => {
      typed[name][i][j] = input.value;
      draw();
    });
    return input;
  }

  function build() {
    byId("race").style.setProperty("--side", size());
    byId("race").classList.toggle("large", size() > 3);
    for (const lane of lanes) {
      lane.cells = {};
      for (const name of "abc") {
        const makeCell = (i, j) => (name === "c" ? make("span", "cell") : makeEntry(lane, name, i, j));
        lane.cells[name] = upTo(size()).map((i) => upTo(size()).map((j) => makeCell(i, j)));
        lane.root.querySelector(`.matrix.${name}`).replaceChildren(...lane.cells[name].flat());
      }
    }
    restart();
  }

  // A row or column that several workers read is striped in all their colours.
  function light(cell, jobs, direction) {
    const stripes = jobs.map(({ worker }, index) => {
      const [from, to] = [index, index + 1].map((edge) => `${(100 * edge) / jobs.length}%`);
      return `color-mix(in srgb, var(--${toneOf(worker)}) 34%, var(--card)) ${from} ${to}`;
    });
    cell.classList.toggle("lit", jobs.length > 0);
    cell.style.backgroundImage = jobs.length ? `linear-gradient(${direction}, ${stripes})` : "";
  }

  function fit(cell, text) {
    cell.title = text.length > 4 ? text : "";
    cell.style.setProperty("--length", text.length);
  }

  function sumLine({ worker, i, j }) {
    const line = make("li", toneOf(worker));
    const pieces = terms(i, j).map(([left, right], k) => `${k ? "+ " : ""}${factor(left)}×${factor(right)}`);
    const sum = make("span", "sum");
    [...pieces, `= ${show(element(i, j))}`].forEach((piece, k) => {
      const term = make(k < size() ? "span" : "strong", "term", piece);
      term.style.animationDelay = `${(0.5 * STEP_MS * k) / size()}ms`;
      sum.append(term, " ");
    });
    line.append(make("span", "worker", worker + 1), " ", sum);
    return line;
  }

  function drawLane(lane) {
    const [n, workers] = [size(), lane.workers()];
    const done = Math.min(steps * workers, n * n);
    const jobs = upTo(workers)
      .map((worker) => ({ worker, index: (steps - 1) * workers + worker }))
      .filter(({ index }) => index >= 0 && index < n * n)
      .map(({ worker, index }) => ({ worker, i: Math.floor(index / n), j: index % n }));

    for (const i of upTo(n)) {
      for (const j of upTo(n)) {
        for (const name of "ab") {
          const input = lane.cells[name][i][j];
          if (input.value !== typed[name][i][j]) input.value = typed[name][i][j];
          markValid(input, !Number.isNaN(entry(name, i, j)));
          fit(input, input.value);
        }
        light(lane.cells.a[i][j], jobs.filter((job) => job.i === i), "to bottom");
        light(lane.cells.b[i][j], jobs.filter((job) => job.j === j), "to right");
        const [result, index] = [lane.cells.c[i][j], i * n + j];
        const current = jobs.some((job) => job.i === i && job.j === j);
        result.textContent = index < done ? show(element(i, j)) : "";
        result.className = index < done ? `cell ${current ? "current" : "done"} ${toneOf(index % workers)}` : "cell";
        fit(result, result.textContent);
      }
    }

    const find = (selector) => lane.root.querySelector(selector);
    const taken = Math.min(steps, stepsFor(lane));
    find(".crew").textContent = workers === 1 ? "1 worker" : `${workers} workers`;
    find(".computed").textContent = `Elements computed: ${done} / ${n * n}`;
    Object.assign(find("progress"), { max: n * n, value: done });
    find(".steps strong").textContent = taken;
    find(".steps span").textContent = `${taken === 1 ? "step" : "steps"}${done === n * n ? ", done" : ""}`;
    const idle = steps ? "Finished, and waiting." : "Ready.";
    find(".sums").replaceChildren(...(jobs.length ? jobs.map(sumLine) : [make("li", "hint", idle)]));
    find(".sums").style.setProperty("--lines", Math.min(lanes[1].workers(), n * n));
  }

  function draw() {
    const [slow, fast] = lanes.map(stepsFor);
    const bad = firstBadEntry();
    if (bad || steps === slow) pause();
    lanes.forEach(drawLane);
    // aria-disabled rather than disabled, which would drop the keyboard's focus.
    step.setAttribute("aria-disabled", String(Boolean(bad) || steps === slow));
    play.setAttribute("aria-disabled", String(Boolean(bad)));
    status.className = bad ? "problem" : "finding";
    const ratio = Number((slow / fast).toFixed(1));
    const crew = lanes[1].workers();
    if (bad) status.textContent = `${bad} needs a number such as -2.5, of at most a million.`;
    else if (steps === slow) status.textContent = `One worker took ${slow} steps and ${crew} took ${fast}: the same result, ${ratio}× sooner.`;
    else if (steps >= fast) status.textContent = `The ${crew} workers are done. The one has ${slow - steps} of ${slow} elements to go.`;
    else status.textContent = steps ? `Step ${steps}: ${steps} against ${steps * crew} elements.` : "Press Play, or take one step at a time.";
  }

  function advance() {
    if (firstBadEntry() || steps === stepsFor(lanes[0])) return;
    steps += 1;
    draw();
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  }

  function restart() {
    pause();
    steps = 0;
    draw();
  }

  play.addEventListener("click", () => {
    if (timer !== null || firstBadEntry()) return pause();
    if (steps === stepsFor(lanes[0])) steps = 0;
    timer = setInterval(advance, STEP_MS);
    play.textContent = "Pause";
    advance();
  });
  step.addEventListener("click", () => {
    pause();
    advance();
  });
  reset.addEventListener("click", restart);
  workersChoice.addEventListener("change", restart);
  sizeChoice.addEventListener("change", build);
  build();
})();
