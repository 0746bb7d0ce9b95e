// node names.mjs ADDON [inspect]: one stack of many kinds of function. V8 counts 😀 twice.
import inspector from "inspector";
import { createRequire } from "module";
import vm from "vm";

const require = createRequire(import.meta.url), native = require(process.argv[2]);
function manyLocals(callback) {
  // A scope keeps the names of over 74 captured variables in a hash table.
  let a0,a1,a2,a3,a4,a5,a6,a7,a8,a9,b0,b1,b2,b3,b4,b5,b6,b7,b8,b9,c0,c1,c2,c3,c4,c5,c6,c7,c8,c9,e0,e1,e2,e3,e4,e5,e6,e7,e8,e9,f0,f1,f2,f3,f4,f5,f6,f7,f8,f9,g0,g1,g2,g3,g4,g5,g6,g7,g8,g9,h0,h1,h2,h3,h4,h5,h6,h7,h8,h9,k0,k1,k2,k3,k4,k5,k6,k7,k8,k9;
  eval("");
  callback();
}

class Shape {
  static #hidden() { this.größe; }
  static get größe() { manyLocals(holder.inferred); }
  static run() { this.#hidden(); }
}

const holder = {};
holder.inferred = function () { eval("(function inEval() { withOffset(spin); })()"); };
const withOffset = vm.runInThisContext("\n(function withOffset(f) { f(); })", { filename: "virtual.js", lineOffset: 100 });
function spin() { for (;;) native.spin(1e8); }

async function* generate() {
  await 0;
  if (process.argv[3]) inspect();
  require("fs").writeSync(1, "ready\n");
  Shape.run();
}

function inspect() {
  const session = new inspector.Session();
  session.connect();
  session.post("Profiler.enable");
  session.post("Profiler.startPreciseCoverage", { callCount: true, detailed: true });
  session.post("Debugger.enable");
}

for await (const _ of generate());
