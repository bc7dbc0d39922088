// How a GPU covers a matrix: a grid of blocks, and a thread for each element.
"use strict";

(() => {
  const LARGEST_SIDE = 65536;
  const MOST_LINES = 64;
  const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

  const [sizeInput, blockChoice, whole, zoom] = ["size", "block", "whole", "zoom"].map((name) => byId(`grid-${name}`));
  let [size, block, blocks] = [0, 0, 0];
  let at = [300, 421]; // the chosen thread's row and column in the grid
  const held = new Set(); // the views in which a choice was made, and which no longer follow the mouse

  const clamp = (value, count) => Math.min(Math.max(Math.floor(value), 0), count - 1);
  const corner = () => at.map((index) => index - (index % block));
  const pair = (numbers) => `(${numbers.join(", ")})`;

  function place(view, name, [y, x], side) {
    for (const [attribute, value] of Object.entries({ x, y, width: side, height: side })) {
      view.querySelector(`.${name}`).setAttribute(attribute, value);
    }
  }

  // Both views draw the same plane, in units of one thread, through different windows.
  function paint(view, [top, left], side) {
    view.setAttribute("viewBox", `${left} ${top} ${side} ${side}`);
    place(view, "idle", [0, 0], blocks * block);
    place(view, "busy", [0, 0], size);
    place(view, "block", corner(), block);
    place(view, "thread", at, 1);
    for (const [name, spacing] of [["threads", 1], ["blocks", block]]) {
      const count = side / spacing <= MOST_LINES ? side / spacing : 0;
      const lines = Array.from({ length: count }, (_, index) => index * spacing).map(
        (offset) => `M${left + offset} ${top}v${side}M${left} ${top + offset}h${side}`,
      );
      view.querySelector(`.${name}`).setAttribute("d", lines.join(""));
    }
  }

  function draw() {
    const side = blocks * block;
    at = at.map((index) => clamp(index, side));
    paint(whole, [0, 0], side);
    paint(zoom, corner(), block);
    const inGrid = corner().map((index) => index / block);
    const inBlock = at.map((index) => index % block);
    const idle = side ** 2 - size ** 2;
    const sums = ["row", "column"].map((name, i) => `${name} ${at[i]} = ${inGrid[i]} × ${block} + ${inBlock[i]}`);
    const texts = {
      element: Math.max(...at) < size ? pair(at) : "none: idle",
      "block-index": pair(inGrid),
      thread: pair(inBlock),
      formula: sums.join("\n"),
      blocks: withCommas(blocks ** 2),
      total: withCommas(side ** 2),
      idle: idle ? `${withCommas(idle)} (${Number(((100 * idle) / side ** 2).toPrecision(2))}%)` : "0",
      "whole-note": `${blocks} × ${blocks} blocks`,
      "zoom-note": `${block} × ${block} threads`,
    };
    for (const [name, text] of Object.entries(texts)) byId(`grid-${name}`).textContent = text;
  }

  function configure() {
    const text = plainText(sizeInput.value).replace(/,(?=\d{3}$)/, "");
    const valid = /^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= LARGEST_SIDE;
    markValid(sizeInput, valid);
    byId("grid-problem").textContent = valid ? "" : `The side is a whole number from 1 to ${withCommas(LARGEST_SIDE)}.`;
    if (valid) size = Number(text);
    block = Number(blockChoice.value);
    blocks = Math.ceil((size ||= 1) / block);
    at = at.map((index) => clamp(index, size));
    held.clear();
    draw();
  }

  for (const view of [whole, zoom]) {
    const point = (event) => {
      const box = view.getBoundingClientRect();
      const [origin, side] = view === whole ? [[0, 0], blocks * block] : [corner(), block];
      const shares = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
      at = shares.map((share, i) => origin[i] + clamp(share * side, side));
      draw();
    };
    // A chosen block still lets the mouse wander over its threads.
    const hold = () => (view === whole ? held.add(whole).delete(zoom) : held.add(whole).add(zoom));
    view.addEventListener("pointermove", (event) => {
      if (event.pointerType === "mouse" && !held.has(view)) point(event);
    });
    // Not on pointerdown, with which a finger also starts to scroll.
    view.addEventListener("pointerup", (event) => {
      hold();
      point(event);
    });
    view.addEventListener("keydown", (event) => {
      if (event.key === "Escape") held.clear();
      if (!(event.key in ARROWS)) return;
      event.preventDefault();
      hold();
      at = at.map((index, i) => index + ARROWS[event.key][i] * (view === whole ? block : 1));
      draw();
    });
  }
  for (const example of document.querySelectorAll("#grid .chip")) {
    example.addEventListener("click", () => {
      sizeInput.value = example.dataset.size;
      blockChoice.value = example.dataset.block;
      configure();
    });
  }
  sizeInput.addEventListener("input", configure);
  blockChoice.addEventListener("change", configure);
  configure();
})();
