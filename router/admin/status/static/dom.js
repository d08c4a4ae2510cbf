// Names come from outside, so they only ever enter the page as text nodes and attribute values.

const SVG = new Set(["svg", "path", "rect", "title"]);

/** `h("p.note", {title: "x"}, "text", child)`. The attributes are optional, and null children are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  node.append(...present(rest));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

/** Changes only what differs, so that a redraw keeps the selection, the focus and what is open. */
export function draw(id, ...children) {
  patchChildren(document.getElementById(id), h("div", children));
}

const keyOf = (node) => node.dataset?.key;

function patchChildren(parent, wanted) {
  const fresh = [...wanted.childNodes];
  const keys = new Set(fresh.map(keyOf));
  const keyed = new Map();
  const unkeyed = [];
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) === undefined) unkeyed.push(old);
    else if (keys.has(keyOf(old)) && !keyed.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove();
  }
  const nodes = fresh.map((node) => {
    const old = keyOf(node) === undefined ? unkeyed.shift() : keyed.get(keyOf(node));
    keyed.delete(keyOf(node));
    if (old?.nodeName === node.nodeName) return patch(old, node);
    old?.remove();
    return node;
  });
  for (const old of unkeyed) old.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, node) {
  if (old.isEqualNode(node)) return old;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, node);
  return old;
}

/** The router's own advice, whose settings stand in backticks. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export const searchLink = (text, content, tabindex) => h("a.search", { href: `#${new URLSearchParams({ request: text })}`, tabindex }, content);

/** Each column is `[title, class, cell]`. On a narrow screen a row is a card, and `data-title` labels its cells. */
export function table(className, columns, rows, keyOfRow) {
  const cell = ([title, kind, content], row) => h(`td.${kind}`, { "data-title": [title].flat()[0] }, content(row));
  const heading = ([title, kind]) => {
    const [name, scope] = [title].flat();
    return h(`th.${kind}`, { scope: "col" }, name, scope && h("small", scope));
  };
  return h(
    `table.${className}`,
    h("thead", h("tr", columns.map(heading))),
    h("tbody", rows.map((row) => h("tr", { "data-key": keyOfRow(row) }, columns.map((column) => cell(column, row))))),
  );
}
