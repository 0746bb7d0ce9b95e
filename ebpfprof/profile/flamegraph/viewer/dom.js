// Making elements. Strings become text nodes, so a name is never read as markup.

const byId = (id) => document.getElementById(id);
const isPressed = (id) => byId(id).getAttribute("aria-pressed") === "true";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function swatch(fill) {
  const made = element("i", "swatch");
  made.style.background = fill;
  return made;
}

const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
