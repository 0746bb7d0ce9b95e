// The profile, as html.py packed it, and the part of it that the user has chosen.
//
// A sample is a row of the columns. Its stack is sites[bounds[n]] up to sites[bounds[n + 1]],
// root first. A site is a line in a function, and a function is an index into names and kinds.

const FLOAT_COLUMNS = ["values", "siteLines"];

async function loadProfile() {
  const { columns, owners, meanings, ...profile } = JSON.parse(byId("data").textContent);
  const unpacking = Object.entries(columns).map(async ([name, text]) => {
    const Column = FLOAT_COLUMNS.includes(name) ? Float64Array : Uint32Array;
    profile[name] = new Column(await inflate(text));
  });
  await Promise.all(unpacking);
  profile.meanings = new Map(meanings);
  profile.threads = owners.map(([comm, pid, thread, tid]) => ({ comm, pid, thread, tid }));

  // The root, and the names of processes and threads, are drawn as if they were functions.
  const groups = new Map();
  const group = (name) => {
    if (!groups.has(name)) {
      groups.set(name, profile.names.push(name) - 1);
      profile.kinds.push("group");
      profile.shades.push(0);
    }
    return groups.get(name);
  };
  profile.root = group("all");
  profile.groups = {
    process: profile.threads.map(({ comm, pid }) => group(comm || pid || "[no process]")),
    thread: profile.threads.map(({ thread, tid }) => group(thread || tid || "[no thread]")),
  };
  return profile;
}

function fromBase64(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  return new Uint8Array(text.length).map((_, n) => text.charCodeAt(n));
}

function inflate(base64) {
  const stream = new Response(fromBase64(base64)).body.pipeThrough(
    new DecompressionStream("deflate"),
  );
  return new Response(stream).arrayBuffer();
}

function weightsOf(profile, measure) {
  const width = profile.measures.length;
  return new Float64Array(profile.owners.length).map(
    (_, sample) => profile.values[sample * width + measure],
  );
}

// In a difference, the base's samples are negative. Elsewhere `before` stays 0.
class Weight {
  constructor(before = 0, after = 0) {
    this.before = before;
    this.after = after;
  }

  add(value) {
    if (value < 0) this.before -= value;
    else this.after += value;
  }

  get size() {
    return this.before + this.after;
  }

  get net() {
    return this.after - this.before;
  }
}

// Weights as text.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

const sign = (value) => (value > 0 ? "+" : value < 0 ? "−" : "");

// Never rounds to 0% or 100%.
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * (share < 1 ? Math.min(share, 0.999) : share)).toFixed(1)}%`;
}

class Figures {
  constructor(measure, whole, isDifference) {
    Object.assign(this, { scales: measure.scales, whole, isDifference });
  }

  plain(value) {
    const fitting = this.scales.find(([size]) => value >= size);
    if (!fitting) return "0";
    const [size, symbol] = fitting;
    const scaled = value / size;
    const isRound = scaled >= 100 || Number.isInteger(scaled);
    return `${isRound ? WHOLE.format(scaled) : scaled.toPrecision(3)} ${symbol}`.trim();
  }

  amount(weight) {
    return (this.isDifference ? sign(weight.net) : "") + this.plain(Math.abs(weight.net));
  }

  // A change is given as a share of the whole base, as pprof gives it.
  share(weight, whole = this.whole) {
    const text = percent(Math.abs(weight.net) / (whole.before || whole.after || 1));
    if (!this.isDifference) return text;
    return text.startsWith("<") ? "≈0%" : sign(weight.net) + text;
  }

  total(root) {
    if (!this.isDifference) return this.amount(root);
    return `${this.sides(root)}, ${this.growth(root)}`;
  }

  sides({ before, after }) {
    return `${this.plain(before)} → ${this.plain(after)}`;
  }

  growth({ before, after, net }) {
    if (!before || !after) return after ? "new" : before ? "gone" : "none";
    return sign(net) + percent(Math.abs(net) / before);
  }
}
