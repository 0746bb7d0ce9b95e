// Which functions match a search, what they weigh, and where they are in the tree.

const exactly = (name) => `^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$`;

// Names are full of brackets and stars, so the text also matches as it is.
function matcher(text, names) {
  // As a pattern, `parse()` would match every overload.
  if (text.includes("(") && names.includes(text)) return (name) => name === text;
  const mindsCase = /\p{Lu}/u.test(text);
  let pattern = null;
  try {
    pattern = new RegExp(text, mindsCase ? "" : "i");
  } catch {
    // It is plain text, then.
  }
  return (name) => (mindsCase ? name : name.toLowerCase()).includes(text) || pattern?.test(name);
}

class Search {
  #found = [];
  #position = -1;
  #unvisited;

  constructor(tree, text) {
    const { names, kinds, bounds, sites, siteFunctions } = tree.profile;
    const test = matcher(text, names);
    this.tree = tree;
    this.matches = Uint8Array.from(names, (name, fn) => kinds[fn] !== "group" && test(name));
    this.isHit = new Uint8Array(tree.weights.length);
    for (const sample of tree.samples) {
      let at = bounds[sample];
      while (at < bounds[sample + 1] && !this.matches[siteFunctions[sites[at]]]) at++;
      this.isHit[sample] = at < bounds[sample + 1];
    }
    this.#unvisited = this.#outermost();
  }

  // A stack counts once, however many of its frames match.
  weightIn(node) {
    const weight = new Weight();
    for (const sample of this.tree.samplesOf(node)) {
      if (this.isHit[sample]) weight.add(this.tree.weights[sample]);
    }
    return weight;
  }

  next() {
    if (this.#position + 1 === this.#found.length) {
      const { value } = this.#unvisited.next();
      if (value) this.#found.push(value);
    }
    this.#position = this.#position + 1 < this.#found.length ? this.#position + 1 : 0;
    return this.#found[this.#position];
  }

  previous() {
    this.#position = Math.max(this.#position - 1, 0);
    return this.#found[this.#position] ?? this.next();
  }

  // The heaviest first. Each round halves the weight below which nodes have to wait.
  *#outermost() {
    const { tree } = this;
    let waiting = [tree.root];
    for (let least = tree.root.size; waiting.length; least /= 2) {
      const [pending, found] = [waiting, []];
      waiting = [];
      for (const node of pending) {
        if (node.size < least) waiting.push(node);
        else if (this.matches[node.fn]) found.push(node);
        else if (this.weightIn(node).size)
          tree.childrenOf(node).forEach((child) => pending.push(child));
      }
      yield* found.sort((a, b) => b.size - a.size);
    }
  }
}
