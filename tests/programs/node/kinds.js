// node kinds.js: three threads, which spin in JavaScript, in a regular expression, and in
// WebAssembly that calls back. The first two are workers with scripts of the same shape.
const { Worker } = require("worker_threads");

const worker = (name, body) =>
  new Worker(`function ${name}() { ${body} }
    require("worker_threads").parentPort.postMessage(0); for (;;) ${name}();`.padEnd(300), { eval: true });

const section = (id, ...bytes) => [id, bytes.length, ...bytes];
const text = (string) => [string.length, ...Buffer.from(string)];
const body = (...code) => [code.length + 2, 0, ...code, 0x0b];
// Each function takes a count. wasm_leaf counts it down; wasm_outer calls that, then the import.
const countDown = [3, 0x40, 0x20, 0, 0x41, 1, 0x6b, 0x22, 0, 0x0d, 0, 0x0b];
const bytes = [
  ...[0, 0x61, 0x73, 0x6d, 1, 0, 0, 0],
  ...section(1, 1, 0x60, 1, 0x7f, 0),
  ...section(2, 1, ...text("host"), ...text("back"), 0, 0),
  ...section(3, 2, 0, 0),
  ...section(7, 1, ...text("run"), 0, 2),
  ...section(10, 2, ...body(...countDown), ...body(0x20, 0, 0x10, 1, 0x20, 0, 0x10, 0)),
  ...section(0, ...text("name"), ...section(1, 2, 1, ...text("wasm_leaf"), 2, ...text("wasm_outer"))),
];

function called_back(count) {
  for (let i = 0; i < count; i++) globalThis.sum = i;
}

function main() {
  const module = new WebAssembly.Module(new Uint8Array(bytes));
  const { run } = new WebAssembly.Instance(module, { host: { back: called_back } }).exports;
  require("fs").writeSync(1, "ready\n");
  for (;;) run(100_000);
}

const workers = [
  worker("counting", "for (let i = 0; i < 1e5; i++) globalThis.sum = i;"),
  worker("matching", '/(a+)+b/.test("aaaaaaaaaaaaaaaa");'),
];
Promise.all(workers.map((each) => new Promise((done) => each.once("message", done)))).then(main);
