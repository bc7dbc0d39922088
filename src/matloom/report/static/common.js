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

function markValid(input, valid) {
  input.setAttribute("aria-invalid", String(!valid));
}

const withCommas = (count) => count.toLocaleString("en-US");
