// What every other script needs of the page.

const main = document.querySelector("main");
const dialog = document.querySelector("dialog");

// Strings become text nodes, so nothing from a log is ever read as markup.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

function note(text) {
  return element("p", { className: "note" }, text);
}

// An element's data is JSON, in the script element that follows it.
function dataOf(holder) {
  return JSON.parse(holder.nextElementSibling.textContent);
}
