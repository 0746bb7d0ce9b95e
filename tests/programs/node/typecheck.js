// node typecheck.js TYPESCRIPT [ROUNDS]: the TypeScript compiler checks its own library files.
const ts = require(process.argv[2]);
const options = { noEmit: true, types: [], noLib: true };
const names = ["es5", "dom"].map((name) => ts.getDefaultLibFilePath({}).replace(/d\.ts$/, `${name}.d.ts`));

require("fs").writeSync(1, "ready\n");
for (let round = 0; round < (process.argv[3] ?? Infinity); round++) {
  ts.getPreEmitDiagnostics(ts.createProgram(names, options));
  require("fs").writeSync(1, "\n");
}
