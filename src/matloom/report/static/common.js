// What the widgets share.
"use strict";

const byId = (id) => document.getElementById(id);

function make(tag, className = "", text = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  return node;
}

// Full-width digits and typeset minus signs read like plain ones.
const plainText = (text) => text.normalize("NFKC").trim().replace(/[−–]/g, "-");

// A decimal such as -2.5e3 or a fraction such as 1/3, else null. "1,5" is ambiguous, and so is refused.
function parseNumber(text) {
  const parts = plainText(text).split("/").map((part) => part.trim());
  const decimal = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i;
  if (parts.length > 2 || !parts.every((part) => decimal.test(part))) return null;
  const [top, bottom = 1] = parts.map(Number);
  return bottom === 0 ? null : top / bottom;
}

function markValid(input, valid) {
  input.setAttribute("aria-invalid", String(!valid));
}

const withCommas = (count) => count.toLocaleString("en-US");
