"""LuaJIT."""
