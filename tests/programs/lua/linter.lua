-- Luacheck checks its own source. Usage: linter.lua ROOT ROUNDS
-- ROOT has Debian's lua-check. It starts after a byte of input, or at the input's end.
local folder = arg[1] .. "/usr/share/lua/5.1"
package.path = ("%s/?.lua;%s/?/init.lua;%s"):format(folder, folder, package.path)
package.cpath = arg[1] .. "/usr/lib/x86_64-linux-gnu/lua/5.1/?.so"
local luacheck = require("luacheck")

local sources = {}
for path in io.popen(("ls '%s'/luacheck/*.lua '%s'/luacheck/stages/*.lua"):format(folder, folder)):lines() do
  sources[#sources + 1] = assert(io.open(path)):read("*a")
end
print("ready")
io.stdout:flush()
io.read(1)
for _ = 1, tonumber(arg[2]) do luacheck.check_strings(sources) end
